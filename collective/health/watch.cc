#include "collective/health/watch.h"

#include <algorithm>

#include "collective/health/departures.h"
#include "collective/health/verdict.h"
#include "core/error.h"

namespace tutti {
namespace {
constexpr auto kAskAfter = 100ms;
constexpr auto kSuspectAfter = 300ms;
constexpr auto kWarnAfter = 1min;
constexpr auto kCensusTime = 500ms;
constexpr size_t kQueriesKept = 64;
}  // namespace

Watch::Watch(std::shared_ptr<Health> health, int rank, const std::vector<std::string>& labels,
             Log log, const Tell& tell)
    : health_(std::move(health)),
      recorder_(health_->recorder()),
      rank_(rank),
      log_(log),
      tell_([tell, rank, group = health_->group()](Notice notice) {
        notice.group = group;
        notice.rank = rank;
        tell(std::move(notice));
      }),
      regroup_(rank, static_cast<int>(labels.size())) {
  for (const std::string& label : labels) witnesses_.push_back({label});
}

void Watch::hear(const Notice& notice) {
  if (!notice.fits(static_cast<int>(witnesses_.size())) || notice.rank == rank_) return;
  switch (notice.kind) {
    case Notice::Kind::query:
      queries_.push_back({notice.sequence, notice.stamp});
      break;
    case Notice::Kind::census:
      join_census(notice.sequence);
      break;
    case Notice::Kind::report:
      if (notice.report.closed || (census_ && census_->sequence == notice.sequence)) {
        witnesses_[notice.rank].report = notice.report;
      }
      if (notice.report.closed) witnesses_[notice.rank].since = Clock::now();
      break;
    case Notice::Kind::failure:
      failure_is_known_ = true;
      health_->fail({notice.code, notice.message, notice.ranks});
      break;
    case Notice::Kind::parting:
      if (!parting_) parting_ = {notice.rank, notice.sequence, Clock::now()};
      break;
    default:
      regroup_.hear(notice, witnesses_, tell_);
  }
}

void Watch::lose(int rank, Fate fate, const std::string& cause) {
  Witness& witness = witnesses_[rank];
  witness.fate = fate;
  witness.cause = cause;
  witness.since = Clock::now();
  if (census_) census_->predates_a_loss = true;
}

void Watch::tick() {
  stalls_ = health_->stalls();
  if (!health_->failed()) {
    // A copy, since a census reads them anew.
    for (const Stall& stall : std::vector(stalls_)) examine(stall);
    compare_queries();
    if (parting_) follow_parting();
    if (census_) conclude();
  }
  announce_failure();
  regroup_.tick(witnesses_, tell_, Clock::now());
}

void Watch::close() {
  announce_failure();
  report(recorder_.latest(), true);
}

// The rank that called shrink has done its part of all calls so far, and those may finish.
void Watch::follow_parting() {
  const bool awaits_a_message =
      std::any_of(stalls_.begin(), stalls_.end(), [&](const Stall& stall) {
        return stall.sequence == 0 && (stall.peer < 0 || stall.peer == parting_->rank) &&
               stall.age >= kCensusTime;
      });
  if (recorder_.latest() > parting_->sequence ||
      (awaits_a_message && Clock::now() - parting_->since >= kCensusTime))
    health_->fail(called_shrink(parting_->rank));
}

void Watch::begin_shrinking(int rivals) {
  if (health_->fail(called_shrink(rank_))) {
    failure_is_known_ = true;
    tell_({.kind = Notice::Kind::parting, .sequence = recorder_.latest()});
  }
  const Error& error = health_->error();
  regroup_.begin(error.code() == ErrorCode::timeout ? error.ranks() : std::vector<int>(), rivals,
                 health_->timeout_or_default({}), Clock::now());
}

void Watch::announce_failure() {
  if (!health_->failed()) return;
  if (!std::exchange(failure_is_known_, true)) {
    const Error& error = health_->error();
    // Other groups need to know, or they would blame the ranks that now give up.
    if (error.code() == ErrorCode::peer_lost)
      tell_({.kind = Notice::Kind::lost, .fate = Fate::dead, .ranks = error.ranks()});
    // An error that blames nobody is this rank's own, and the others need to know whose.
    const bool own = error.ranks().empty() && error.code() != ErrorCode::timeout;
    tell_({.kind = Notice::Kind::failure,
           .code = error.code(),
           .message = own ? fmt::format("{} failed: {}", name_ranks(witnesses_, {rank_}),
                                        message_of(error))
                          : message_of(error),
           .ranks = own ? std::vector{rank_} : error.ranks()});
  }
  health_->mark_announced();
}

void Watch::examine(const Stall& stall) {
  const auto call = recorder_.recall(stall.sequence);
  if (const auto error = blame_the_departed(witnesses_, rank_, stall, call, Clock::now()))
    return void(health_->fail(*error));
  if (wants_census(stall, call)) return call_census(stall.sequence);
  const auto is_ours = [&](const Query& query) { return query.sequence == stall.sequence; };
  if (call && stall.age >= kAskAfter && std::none_of(queries_.begin(), queries_.end(), is_ours)) {
    queries_.push_back({call->sequence, call->stamp});
    tell_({.kind = Notice::Kind::query, .sequence = call->sequence, .stamp = call->stamp});
  }
}

bool Watch::wants_census(const Stall& stall, const std::optional<Call>& call) {
  const bool closed_early =
      std::any_of(witnesses_.begin(), witnesses_.end(), [&](const Witness& witness) {
        return witness.has_closed() && witness.report->latest < stall.sequence;
      });
  if (stall.disputed || closed_early || stall.age >= stall.timeout ||
      (stall.age >= kWarnAfter && warned_ != stall.sequence)) {
    return true;
  }
  // These may well find nothing, and so are asked ever less often.
  const bool suspicious =
      call ? needs_every_rank(*call) && !lost_ranks(witnesses_).empty() : health_->is_closing();
  if (!suspicious || stall.age < kSuspectAfter || Clock::now() < next_routine_census_) return false;
  next_routine_census_ = Clock::now() + std::min<milliseconds>(stall.age, 10s);
  return true;
}

// A query stays, since it may be about a call that this rank has yet to make.
void Watch::compare_queries() {
  while (queries_.size() > kQueriesKept) queries_.pop_front();
  for (const Query& query : queries_) {
    const auto call = recorder_.recall(query.sequence);
    if (call && call->stamp != query.stamp) return call_census(query.sequence);
  }
}

void Watch::call_census(uint64_t sequence) {
  if (census_) return;
  tell_({.kind = Notice::Kind::census, .sequence = sequence});
  join_census(sequence);
}

// Of two censuses at once, all ranks settle on the one about the earlier call.
void Watch::join_census(uint64_t sequence) {
  if (!census_ || sequence < census_->sequence) {
    census_ = Census{sequence, Clock::now() + kCensusTime};
    for (Witness& witness : witnesses_) {
      if (!witness.has_closed()) witness.report.reset();
    }
  }
  stalls_ = health_->stalls();
  report(sequence, false);
}

void Watch::report(uint64_t sequence, bool closed) {
  Report own{recorder_.latest(),
             stalls_.empty() ? Report::kNobody : stalls_[0].peer,
             health_->is_closing() && !stalls_.empty() && stalls_[0].age >= kSuspectAfter,
             closed,
             {},
             recorder_.errands()};
  const uint64_t last = std::min(sequence, own.latest);
  for (uint64_t at = last - std::min(last, Report::kCalls) + 1; at <= last; ++at) {
    if (const auto call = recorder_.recall(at)) own.calls.push_back(*call);
  }
  if (census_ && census_->sequence == sequence) {
    census_->reported = own.latest;
    witnesses_[rank_].report = own;
  }
  tell_({.kind = Notice::Kind::report, .sequence = sequence, .report = own});
}

void Watch::conclude() {
  const uint64_t sequence = census_->sequence;
  if (census_->reported < std::min(recorder_.latest(), sequence)) report(sequence, false);

  // Who is in the minority is known only once all have made the call.
  const std::optional<Error> disagreement = find_disagreement(witnesses_, sequence);
  const bool complete =
      std::all_of(witnesses_.begin(), witnesses_.end(), [&](const Witness& witness) {
        return witness.is_lost() || witness.has_closed() ||
               (witness.report && (!disagreement || witness.report->latest >= sequence));
      });
  if (!complete && Clock::now() < census_->end) return;
  const bool current = !census_->predates_a_loss;
  census_.reset();
  if (disagreement) return void(health_->fail(*disagreement));
  for (const Stall& stall : stalls_) judge(stall, current && stall.sequence == sequence);
}

void Watch::judge(const Stall& stall, bool reports_are_current) {
  const auto call = recorder_.recall(stall.sequence);
  if (reports_are_current && stall.age >= kSuspectAfter) {
    if (const auto error = call ? blame_an_early_exit(witnesses_, rank_, *call)
                                : find_deadlock(witnesses_, rank_, Clock::now()))
      health_->fail(*error);
  }
  if (stall.disputed && stall.age >= kCensusTime)
    health_->fail(unexplained_mismatch(stall.sequence, stall.peer));
  if (stall.age >= stall.timeout) health_->fail(explain_delay(witnesses_, rank_, stall));
  if (stall.age >= kWarnAfter && !health_->failed() &&
      std::exchange(warned_, stall.sequence) != stall.sequence) {
    log_(LogLevel::warn, "{}", message_of(explain_delay(witnesses_, rank_, stall)));
  }
}

}  // namespace tutti
