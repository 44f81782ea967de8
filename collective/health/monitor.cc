#include "collective/health/monitor.h"

namespace tutti {
namespace {

// The longest sleep between two steps, and so the period at which stalls are sampled.
constexpr auto kTick = 50ms;
// These two are in response timeouts. A status request stays open for longer than its root waits
// for the next answer.
constexpr int kRequestLifetime = 2;
// A finished wait is reported for half as long as it lasted, up to this: time for a few rounds.
constexpr int kMaxWaitRetention = 8;

// A payload that does not decode is dropped, without affecting the other statements.
template <class Work>
void ignoring_malformed(Work work) try {
  work();
} catch (const Error&) {  // NOLINT(bugprone-empty-catch)
}

bool excludes_somebody(const Statement& statement) {
  return statement.key.topic == Topic::vote || statement.key.topic == Topic::decision;
}

}  // namespace

Monitor::Monitor(int rank, std::shared_ptr<const JobLayout> layout, MonitorNetwork& network,
                 Log log, MaybeAliveRule maybe_alive_rule)
    : job_(rank, std::move(layout)),
      table_(job_.size()),
      overlay_(job_, network, table_, *this),
      context_{job_, *this, overlay_, maybe_alive_rule, log} {}

std::optional<int> Monitor::find_missing_neighbour() const {
  // After a loss the job cannot start anyway, and its first call says why.
  return job_.lost.empty() ? overlay_.find_missing_neighbour() : std::nullopt;
}

void Monitor::publish(const Statement& statement) {
  has_own_update_ |= table_.merge(statement, job_.rank, now_);
}

Clock::duration Monitor::step(Deadline real_time) {
  now_ = Deadline(clock_.elapsed(real_time));
  overlay_.receive(now_);
  handle_updates();
  for (Reports& reports : overlay_.take_reports()) {
    if (reports.round.topic == Topic::survey) {
      survey_answers_.push_back(std::move(reports));
      continue;
    }
    const auto group = groups_.find(reports.round.group);
    if (group != groups_.end())
      ignoring_malformed([&] { group->second.watchdog.handle(reports, now_); });
  }
  tick_groups();
  update_longest_wait();
  answer_rounds();
  answer_surveys();
  flush();
  table_.expire(now_, [&](const Statement& statement) { return is_needed(statement); });
  if (table_.has_updates() || overlay_.has_reports()) return 0ms;
  return std::clamp<Clock::duration>(overlay_.next_due().value_or(now_ + kTick) - now_, 0ms, kTick);
}

// Sends pending updates. A thread that was waiting for its group's failure to be announced may then
// throw (see Health::throw_error).
void Monitor::flush() {
  overlay_.send(now_, has_own_update_);
  has_own_update_ = false;
  for (auto& [id, group] : groups_) {
    if (group.watchdog.has_announced()) group.watchdog.health().mark_announced();
  }
}

void Monitor::handle_updates() {
  while (const StatementTable::Entry* entry = table_.take_update())
    ignoring_malformed([&] { handle(entry->statement); });
}

void Monitor::handle(const Statement& statement) {
  const Statement::Key& key = statement.key;
  if (key.topic <= Topic::unreachable) return job_.handle(statement);
  if (key.topic == Topic::survey) {
    Statement::Key& latest = open_surveys_[statement.priority];
    latest = std::max(latest, key);
  }
  if (key.topic > Topic::withdrawn) return;
  if (key.topic == Topic::round) {
    open_requests_[key] = {decode<StatusRequest>(statement.payload), statement.priority,
                           now_ + kRequestLifetime * job_.response_timeout, std::nullopt};
  }
  if (const auto group = groups_.find(key.group); group != groups_.end())
    group->second.watchdog.handle(statement, now_);
  if (!excludes_somebody(statement) || !decode<RankSet>(statement.payload).contains(job_.rank))
    return;
  for (auto& [id, group] : groups_) group.watchdog.agreement().handle_exclusion(statement);
  publish({key, {job_.rank}, statement.payload});  // Acknowledges it; see `is_needed`.
}

// Whether the statement must stay in the table, however old it is.
bool Monitor::is_needed(const Statement& statement) const {
  const Statement::Key& key = statement.key;
  if (key.topic <= Topic::unreachable) return true;
  if (key.topic == Topic::query || key.topic == Topic::round || key.topic == Topic::paused ||
      key.topic == Topic::survey)
    return false;
  // An exclusion stays until each excluded rank has acknowledged it or died. A rank that resumes
  // after a long stop must learn of its exclusion before it learns that the survivors have exited.
  bool is_unacknowledged = false;
  ignoring_malformed([&] {
    is_unacknowledged = excludes_somebody(statement) &&
                        !(statement.ranks | job_.dead).includes(decode<RankSet>(statement.payload));
  });
  return is_unacknowledged || groups_.contains(key.group);
}

void Monitor::tick_groups() {
  for (auto& [id, group] : groups_) {
    if (const auto parent = groups_.find(group.watchdog.ancestry().parent); parent != groups_.end())
      group.watchdog.note_parent(parent->second.watchdog);
    group.watchdog.tick(now_);
    const uint64_t calls = group.watchdog.health().recorder().count_calls();
    if (std::exchange(group.calls, calls) != calls) group.last_call = now_;
  }
  for (auto& [id, group] : groups_) {
    Watchdog& watchdog = group.watchdog;
    watchdog.forget_pauses([&](uint64_t shrinking) { return groups_.contains(shrinking); });
    if (const auto parent = groups_.find(watchdog.ancestry().parent); parent != groups_.end())
      watchdog.follow_parent(parent->second.watchdog);
    if (!watchdog.agreement().cause() || watchdog.agreement().has_begun()) continue;
    for (auto& [other_id, other] : groups_) other.watchdog.follow_shrink(watchdog, now_);
  }
  for (auto& [id, group] : groups_) group.watchdog.announce_failure();
  track_thrown_errors();
}

// Picks the wait that this rank reports in status rounds. A rank that has just come out of a long
// wait is behind because of that wait, and so reports it for a while longer.
void Monitor::update_longest_wait() {
  const Clock::duration retention = milliseconds(longest_wait_.waited_ms) / 2;
  if (now_ - longest_wait_seen_ >
      std::min<Clock::duration>(retention, kMaxWaitRetention * job_.response_timeout))
    longest_wait_ = {job_.rank};
  for (const auto& [id, group] : groups_) {
    for (const Stall& stall : group.watchdog.stalls()) {
      const Report wait = report_of(group.watchdog, stall);
      if (!stall.blocks || wait.waited_ms < longest_wait_.waited_ms) continue;
      longest_wait_ = wait;
      longest_wait_seen_ = now_;
    }
  }
}

Report Monitor::report_of(const Watchdog& watchdog, const Stall& stall) const {
  return {job_.rank, watchdog.health().members()->job_rank(stall.peer), to_ms(stall.age())};
}

// This rank's answer to a status request. A rank that does not have the group open sends no
// history.
Reports::Bundle Monitor::make_report(uint64_t group, const OpenRequest& open) const {
  Report report = longest_wait_;
  const auto found = groups_.find(group);
  if (found == groups_.end()) return {{}, {report}};
  const Watchdog& watchdog = found->second.watchdog;
  for (const Stall& stall : watchdog.stalls()) {
    if (report.is_stuck_closing != 0 || !watchdog.is_stuck_closing(stall)) continue;
    report = report_of(watchdog, stall);
    report.is_stuck_closing = 1;
  }
  const Recorder& recorder = watchdog.health().recorder();
  History history = History::of(recorder, open.request.sequence);
  if (job_.rank == open.root || job_.rank == open.request.peer)
    history.p2p_records = recorder.p2p_records();
  return {encode(history), {report}};
}

void Monitor::answer_rounds() {
  for (auto entry = open_requests_.begin(); entry != open_requests_.end();) {
    auto& [key, open] = *entry;
    const auto group = groups_.find(key.group);
    const uint64_t reached =
        std::min(open.request.sequence,
                 group == groups_.end() ? 0 : group->second.watchdog.health().recorder().latest());
    if (std::exchange(open.reported, reached) != reached)
      overlay_.forward_reports({key, open.root, 0, {make_report(key.group, open)}});
    const bool is_over = reached == open.request.sequence || now_ > open.until;
    entry = is_over ? open_requests_.erase(entry) : std::next(entry);
  }
}

uint64_t Monitor::begin_survey() {
  publish(
      {{0, Topic::survey, ++surveys_begun_, static_cast<uint64_t>(job_.rank)}, {}, {}, job_.rank});
  return surveys_begun_;
}

void Monitor::answer_surveys() {
  if (open_surveys_.empty()) return;
  std::vector<survey::GroupState> states;
  for (auto& [id, group] : groups_) {
    Watchdog& watchdog = group.watchdog;
    states.push_back(
        {&watchdog.health(), watchdog.ancestry().depth, watchdog.stalls(), now_ - group.last_call});
    if (watchdog.agreement().has_begun() && !watchdog.agreement().outcome())
      states.back().in_shrink = now_ - group.shrink_began;
  }
  const auto bundles = survey::answer(
      job_, std::move(states), other_waits_ ? other_waits_() : std::vector<survey::LabelledWait>());
  for (const auto& [root, key] : std::exchange(open_surveys_, {}))
    overlay_.forward_reports({key, root, 0, bundles});
}

std::optional<survey::LabelledWait> Monitor::find_long_wait() const {
  std::optional<survey::LabelledWait> longest;
  for (const auto& [id, group] : groups_) {
    for (const Stall& stall : group.watchdog.stalls()) {
      const Report wait = report_of(group.watchdog, stall);
      if (!stall.blocks || stall.age() < survey::kLongWait ||
          (longest && wait.waited_ms <= longest->waited_ms))
        continue;
      longest = {survey::describe_wait(group.watchdog.health(), stall),
                 wait.waits_for >= 0 ? job_.layout->labels[wait.waits_for] : "", wait.waited_ms};
    }
  }
  return longest;
}

void Monitor::watch(std::shared_ptr<Health> health, uint64_t parent, bool by_shrink) {
  track_thrown_errors();
  const auto known = groups_.find(parent);
  const int depth =
      known == groups_.end() ? 0 : known->second.watchdog.ancestry().depth + (by_shrink ? 0 : 1);
  // Creating a group counts as a call on its parent, although it may have no sequence number.
  if (known != groups_.end()) known->second.last_error.reset();
  const uint64_t id = health->group();
  const Ancestry ancestry{
      parent, depth, depth == 0 ? health->members() : known->second.watchdog.ancestry().outermost};
  groups_.try_emplace(id, context_, std::move(health), ancestry);
  // Faster ranks may have published statements about the group before it was open here.
  table_.replay(id);
  handle_updates();
}

void Monitor::unwatch(const Health& health) {
  watchdog_of(health).close(last_error_for(health));
  groups_.erase(health.group());
  flush();
}

void Monitor::fail_all(const Error& error) {
  for (auto& [id, group] : groups_) group.watchdog.health().fail(error);
}

void Monitor::leave() {
  publish({{0, Topic::proven_dead}, {job_.rank}});
  flush();
}

void Monitor::track_thrown_errors() {
  for (auto& [id, group] : groups_) {
    const uint64_t throw_count = group.watchdog.health().throw_count();
    if (std::exchange(group.throw_count, throw_count) == throw_count) continue;
    const auto error = std::make_shared<const Failure>(group.watchdog.failure());
    for (auto& [other_id, other] : groups_) {
      other.last_error = error;
      other.calls_before_error = other.watchdog.health().recorder().count_calls();
    }
  }
}

std::optional<Failure> Monitor::last_error_for(const Health& health) {
  track_thrown_errors();
  const Group& group = groups_.at(health.group());
  if (!group.last_error ||
      group.calls_before_error != group.watchdog.health().recorder().count_calls())
    return std::nullopt;
  return *group.last_error;
}

void Monitor::pass_on_last_error(const Health& health) {
  if (const auto error = last_error_for(health)) watchdog_of(health).fail(error->passed_on());
}

void Monitor::begin_shrink(const Health& health, const std::shared_ptr<ShrinkChain>& chain) {
  Watchdog& watchdog = watchdog_of(health);
  watchdog.fail_to_shrink();
  groups_.at(health.group()).shrink_began = now_;
  for (auto& [id, group] : groups_) {
    if (!group.watchdog.health().failed()) group.watchdog.pause_for(health.group());
  }
  watchdog.agreement().begin(chain, watchdog.failure(), now_);
}

const std::optional<ShrinkAgreement::Outcome>& Monitor::shrink_outcome(const Health& health) {
  return watchdog_of(health).agreement().outcome();
}

void Monitor::withdraw(const Health& health, const Failure& reason) {
  watchdog_of(health).agreement().withdraw(reason);
  flush();
}

}  // namespace tutti
