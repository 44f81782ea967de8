// A watchdog's statements, queries and status rounds. peer_loss.cc handles ranks that have left.

#include "collective/health/watchdog.h"

#include "collective/health/overlay.h"
#include "core/wire.h"

namespace tutti {
namespace {

// The ages at which a stall causes a query, a routine status round if it looks suspicious, and a
// warning in the log. Shorter waits are normal, and cause no traffic.
constexpr auto kQueryAfter = 100ms;
constexpr auto kSuspectAfter = 300ms;
constexpr auto kWarnAfter = 1min;
// A kernel may briefly see the flag of the previous call, so a wrong signature must persist.
constexpr auto kTrustMismatchAfter = 500ms;
// A connection may break because its peer's whole host is lost, which the monitors' own links show
// up to a keepalive interval later. So a peer that does not answer gets this long.
constexpr milliseconds kAwaitHostLoss = 4s;
// The bounds of the pause after a round that this rank has led.
constexpr auto kMinTimeBetweenRounds = 50ms;
constexpr auto kMaxTimeBetweenRounds = 10s;
// The pause after another rank's request, in response timeouts: time for all its attempts.
constexpr int kPauseForOtherRoot = 4;
// These bound the memory for queries, and the size of a failure that is flooded.
constexpr size_t kQueriesKept = 64;
constexpr size_t kMaxMessage = 64 * kKiB;

}  // namespace

Watchdog::Watchdog(const Context& context, std::shared_ptr<Health> health, Ancestry ancestry)
    : job_(context.job),
      publisher_(context.publisher),
      overlay_(context.overlay),
      log_(context.log),
      health_(std::move(health)),
      ancestry_(std::move(ancestry)),
      agreement_(job_, publisher_, *health_, context.maybe_alive_rule) {}

void Watchdog::publish(Topic topic, uint64_t number, uint64_t detail, std::string payload) {
  const bool is_about_this_rank = topic == Topic::closed || topic == Topic::paused;
  publisher_.publish({{health_->group(), topic, number, detail},
                      is_about_this_rank ? RankSet{job_.rank} : RankSet(),
                      std::move(payload)});
}

void Watchdog::handle(const Statement& statement, Deadline now) {
  const Statement::Key& key = statement.key;
  const RankSet others = (statement.ranks & members().set()) - RankSet{job_.rank};
  switch (key.topic) {
    case Topic::query:
      queries_.push_back({key.number, key.detail});
      if (queries_.size() > kQueriesKept) queries_.pop_front();
      return;
    case Topic::round:
      return handle_round(statement, now);
    case Topic::failure:
      failure_is_known_ = true;
      return fail(decode<Failure>(statement.payload));
    case Topic::closed: {
      const RankSet added = others - closed_;
      if (added.empty()) return;
      const auto same =
          std::find_if(close_records_.begin(), close_records_.end(),
                       [&](const auto& known) { return known.ranks.intersects(others); });
      if (same == close_records_.end())
        close_records_.push_back({added, decode<CloseInfo>(statement.payload)});
      else
        same->ranks |= added;
      closed_ |= added;
      return;
    }
    case Topic::paused:
      if (!others.empty()) paused_[{key.detail, key.number}] |= others;
      return;
    default:
      agreement_.handle(statement, now);
  }
}

// When several ranks start a round at once, their requests merge and the lowest rank becomes the
// root. The others drop their rounds, since the root's diagnosis reaches them all.
void Watchdog::handle_round(const Statement& statement, Deadline now) {
  RoundState& rounds = rounds_[statement.key.detail != 0 ? 1 : 0];
  if (statement.priority == job_.rank || statement.key.number < rounds.latest) return;
  rounds.latest = statement.key.number;
  rounds.next_allowed =
      std::max(rounds.next_allowed, now + kPauseForOtherRoot * job_.response_timeout);
  if (round_ && round_->is_current(statement.key)) round_.reset();
  if (const auto request = decode<StatusRequest>(statement.payload); request.warns != 0)
    warned_ = request.sequence;
}

void Watchdog::handle(const Reports& reports, Deadline now) {
  if (round_) round_->handle(reports, members(), now);
}

void Watchdog::tick(Deadline now) {
  health_->find_stalls(now, stalls_);
  for (const Stall& stall : stalls_) {
    if (!health_->failed()) check_stall(stall, now);
  }
  if (stalls_.empty()) departure_noticed_.clear();
  if (!health_->failed()) compare_queries(now);
  if (round_ && !health_->failed()) advance_round(now);
  announce_failure();
  agreement_.tick(closed_, now);
}

void Watchdog::fail(const Failure& failure) {
  if (failure.culprits.end() > static_cast<size_t>(job_.size())) return;
  suspects_ |= failure.suspects;
  health_->fail(failure);
}

Failure Watchdog::failure() const {
  Failure failure = Failure::of(health_->error());
  failure.suspects = suspects_;
  if (failure.code == ErrorCode::timeout) failure.suspects |= failure.culprits;
  // An error that names no rank is this rank's own, so name this rank for the others.
  if (failure.culprits.empty() && failure.code != ErrorCode::timeout) {
    failure.culprits.insert(job_.rank);
    failure.message = fmt::format("{} failed: {}", names().of(failure.culprits), failure.message);
  }
  failure.message.resize(std::min(failure.message.size(), kMaxMessage));
  return failure;
}

void Watchdog::announce_failure() {
  if (!health_->failed() || std::exchange(failure_is_known_, true)) return;
  round_.reset();
  const Failure own = failure();
  // Tell the other groups which death was the cause, or they would blame the ranks that exit on
  // this error.
  if (own.code == ErrorCode::peer_lost && own.culprits.intersects(job_.dead))
    publisher_.publish({{0, Topic::culprit}, own.culprits & job_.dead});
  publish(Topic::failure, 0, 0, encode(own));
}

void Watchdog::close(const std::optional<Failure>& cause) {
  announce_failure();
  const uint64_t latest = health_->recorder().latest();
  CloseInfo close_info{{latest}};
  // In a failed group nobody compares calls any more.
  if (!health_->failed())
    close_info = {History::of(health_->recorder(), latest), cause.has_value(),
                  cause.value_or(Failure())};
  const Call* last = close_info.history.find(latest);
  publish(Topic::closed, health_->failed() ? 0 : latest,
          mix(last != nullptr ? last->signature : 0, close_info.has_cause ? 1 : 0),
          encode(close_info));
}

void Watchdog::pause_for(uint64_t shrinking) {
  publish(Topic::paused, health_->recorder().latest(), shrinking);
}

void Watchdog::forget_pauses(const std::function<bool(uint64_t group)>& is_open) {
  std::erase_if(paused_, [&](const auto& entry) { return !is_open(entry.first.first); });
}

void Watchdog::fail_to_shrink() {
  if (!health_->fail(called_shrink(members().ranks_of({job_.rank}).at(0))))
    return announce_failure();
  failure_is_known_ = true;
  pause_for(health_->group());
}

// Why the stall calls for a status round, if it does.
std::optional<StatusRound::Purpose> Watchdog::round_purpose_for(
    const Stall& stall, const std::optional<Call>& call) const {
  // A receive from any source has lost one peer's connection. That is an error only if the peer is
  // still in the group, which its answer in a round would show.
  if (stall.is_optional) {
    const int peer = members().job_rank(stall.peer);
    if (stall.age() < kQueryAfter || closed_.contains(peer) || job_.lost.contains(peer))
      return std::nullopt;
    return Purpose::routine;
  }
  const bool closed_early = std::any_of(
      close_records_.begin(), close_records_.end(),
      [&](const CloseRecord& record) { return record.close_info.history.latest < stall.sequence; });
  if (stall.age() >= stall.timeout) return Purpose::deadline;
  if (stall.mismatched || closed_early || !stall.connection_error.empty()) return Purpose::mismatch;
  if (stall.age() >= kWarnAfter && stall.blocks && warned_ != stall.sequence)
    return Purpose::warning;
  // A lost member may already have done its part of the call, and a closing peer may yet match the
  // message. Only a round can tell.
  const bool is_suspicious =
      call ? needs_every_rank(*call) && !closed_.includes(job_.lost & members().set())
           : is_stuck_closing(stall);
  if (is_suspicious && stall.age() >= kSuspectAfter) return Purpose::routine;
  return std::nullopt;
}

void Watchdog::check_stall(const Stall& stall, Deadline now) {
  const std::optional<Call> call = health_->recorder().find_call(stall.sequence);
  if (const auto failure = diagnose_peer_loss(stall, call, now)) return fail(*failure);
  if (const auto purpose = round_purpose_for(stall, call))
    begin_round(*purpose, stall.sequence, members().job_rank(stall.peer), now);
  if (stall.age() < kQueryAfter || stall.is_optional) return;
  // A stalled send or receive queries the last collective: the peer may have diverged there.
  const Recorder& recorder = health_->recorder();
  const std::optional<Call> queried =
      stall.is_message() ? recorder.find_call(recorder.latest()) : call;
  const auto is_ours = [&](const Query& query) { return query.sequence == queried->sequence; };
  if (queried && std::none_of(queries_.begin(), queries_.end(), is_ours))
    publish(Topic::query, queried->sequence, queried->signature);
}

// A query is kept after the comparison, since it may be about a call that this rank has yet to
// make.
void Watchdog::compare_queries(Deadline now) {
  for (const Query& query : queries_) {
    const auto call = health_->recorder().find_call(query.sequence);
    if (call && call->signature != query.signature)
      return begin_round(Purpose::mismatch, query.sequence, -1, now);
  }
}

void Watchdog::begin_round(Purpose purpose, uint64_t sequence, int peer, Deadline now) {
  const bool is_urgent = StatusRound::is_urgent(purpose);
  if (round_ && (StatusRound::is_urgent(round_->purpose()) || !is_urgent)) return;
  if (now < rounds_[is_urgent ? 1 : 0].next_allowed) return;
  round_.emplace(purpose, sequence, peer, job_.lost.size());
  start_attempt(now);
}

void Watchdog::start_attempt(Deadline now) {
  RoundState& rounds = rounds_[StatusRound::is_urgent(round_->purpose()) ? 1 : 0];
  publisher_.publish(round_->start_attempt(health_->group(), ++rounds.latest, job_.rank, now));
}

// Waits for more answers, retries, or ends the round with a diagnosis.
void Watchdog::advance_round(Deadline now) {
  const bool is_quiet = round_->quiet_for(now) >= job_.response_timeout;
  if (!round_->take_new_answers() && !is_quiet) return;
  const RankSet& outer_ranks = ancestry_.outermost->set();
  const JobStatus status{names(), round_->answers(), close_records_, closed_ | job_.lost,
                         outer_ranks};
  const RankSet missing = round_->find_missing(members().set(), outer_ranks, status.departed);
  if (!missing.empty() && !is_quiet) return;
  const std::optional<Failure> disagreement = find_disagreement(status, round_->sequence());
  // The minority of a disagreement is known only once every member has made the call.
  if (!missing.empty() || (disagreement && round_->is_any_behind())) {
    if (!is_quiet) return;
    if (round_->has_attempts_left()) {
      overlay_.add_extra_links(missing);
      return start_attempt(now);
    }
  }

  if (disagreement) fail(*disagreement);
  Clock::duration longest{};
  for (const Stall& stall : stalls_) {
    if (stall.sequence == round_->sequence() && !health_->failed())
      diagnose(stall, *round_, status);
    longest = std::max(longest, stall.age());
  }
  std::erase_if(queries_, [&](const Query& query) {
    const auto call = health_->recorder().find_call(query.sequence);
    return query.sequence == round_->sequence() && call && call->signature != query.signature;
  });
  // A routine round may well find nothing, so such rounds back off as the wait grows.
  const bool is_urgent = StatusRound::is_urgent(round_->purpose());
  rounds_[is_urgent ? 1 : 0].next_allowed =
      now + std::clamp<Clock::duration>(is_urgent ? 0s : longest, kMinTimeBetweenRounds,
                                        kMaxTimeBetweenRounds);
  round_.reset();
}

// Fails the group, or logs a warning, if the finished round gives a reason to.
void Watchdog::diagnose(const Stall& stall, const StatusRound& round, const JobStatus& status) {
  // The answers may predate a wait that began during the round.
  if (stall.since > round.start()) return;
  const std::optional<Call> call = health_->recorder().find_call(stall.sequence);
  const int peer = members().job_rank(stall.peer);
  const bool has_left = status.departed.contains(peer);
  if (!stall.connection_error.empty() &&
      (!stall.is_optional || (status.answers.contains(peer) && !has_left))) {
    const bool may_be_lost = !has_left && !status.answers.contains(peer) &&
                             stall.age() < std::min(kAwaitHostLoss, stall.timeout);
    if (!may_be_lost && (!stall.is_message() || !has_left))
      fail(broken_connection(names(), peer, stall.connection_error));
    return;
  }
  if (stall.is_optional) return;

  // If the call needs every rank and a live member has yet to make it, a rank that was lost before
  // the round cannot have finished it.
  if (const RankSet lost = (job_.lost & members().set()) - closed_;
      call && !lost.empty() && round.losses_at_start() == job_.lost.size() &&
      needs_every_rank(*call) && is_any_late(status, stall.sequence))
    return fail(explain_loss(lost, call));
  if (const auto deadlock = is_stuck_closing(stall) ? find_deadlock(status) : std::nullopt)
    return fail(*deadlock);
  if (stall.mismatched && stall.age() >= kTrustMismatchAfter)
    return void(health_->fail(unexplained_mismatch(stall.sequence, stall.peer)));

  if (round.purpose() == Purpose::deadline && stall.age() >= stall.timeout)
    return fail(explain_delay(status, stall));
  if (round.purpose() == Purpose::warning && stall.age() >= kWarnAfter &&
      std::exchange(warned_, stall.sequence) != stall.sequence)
    log_(LogLevel::warn, "{}", message_of(members().localise(explain_delay(status, stall))));
}

}  // namespace tutti
