// Decides whether a stalled call is waiting for a rank that has exited, closed the group or gone to
// shrink one. A rank that finished its part before it left must not cause an error.

#include "collective/health/watchdog.h"

namespace tutti {
namespace {

// How long a wait must outlast its peer's departure before it fails, since the peer's last data may
// still arrive. A thread with nothing in flight only has to poll once more.
constexpr auto kPollGrace = 20ms;
// A kernel's or a stream's stall may be out of date, and the program's own transport may be slow.
constexpr auto kArrivalGrace = 200ms;
// For a peer that closed the group normally, or a collective that does not say whom it waits for.
constexpr auto kLongArrivalGrace = 500ms;
// The age from which a wait is suspected of deadlocking with a close or a shrink.
constexpr auto kStuckAfter = 1s;

// A rank that has made a call has done its part of it, but not of its replays. Only a replay can be
// of a call that the Recorder has forgotten.
bool is_replay(const Stall& stall, const std::optional<Call>& call) {
  return !stall.is_message() && (!call || call->is_captured != 0);
}

}  // namespace

bool Watchdog::is_stuck_closing(const Stall& stall) const {
  const int peer = members().job_rank(stall.peer);
  const RankSet departed = closed_ | job_.lost;
  // What a rank sent before it left may still be on its way.
  const bool awaits_departed = peer >= 0
                                   ? departed.contains(peer)
                                   : stall.in_flight != InFlight::none &&
                                         departed.includes(members().set() - RankSet{job_.rank});
  return health_->is_closing() && stall.is_message() && !stall.is_optional &&
         stall.age() >= kStuckAfter && !awaits_departed;
}

// Whether no more data can come from the awaited ranks, all of which have left. `all_closed`: they
// closed the group, and none was lost.
bool Watchdog::is_drained(const Stall& stall, bool all_closed, Deadline now) {
  if (!stall.connection_error.empty() || stall.age() >= stall.timeout) return true;
  if (stall.in_flight == InFlight::until_end ||
      (stall.in_flight == InFlight::unknown && all_closed))
    return false;
  const Deadline noticed = departure_noticed_.try_emplace(stall.peer, now).first->second;
  const Clock::duration lasted = stall.last_seen - std::max(noticed, stall.since);
  if (!stall.is_message() && stall.peer < 0) return lasted >= kLongArrivalGrace;
  if (stall.polls != 0 && stall.in_flight == InFlight::none) return lasted >= kPollGrace;
  return lasted >= (all_closed ? kLongArrivalGrace : kArrivalGrace);
}

// A rank that closes its last communicator leaves the job, though its process may go on.
Failure Watchdog::explain_loss(const RankSet& lost, const std::optional<Call>& call) const {
  const bool has_left = closed_parent_.includes(lost) && health_->recorder().latest() == 1;
  return lost_ranks(names(), lost, call,
                    has_left ? "it has closed the communicator that this one is made from"
                             : job_.cause_of_loss(lost.list()[0]));
}

std::optional<Failure> Watchdog::diagnose_peer_loss(const Stall& stall,
                                                    const std::optional<Call>& call, Deadline now) {
  if (stall.is_optional || (closed_.empty() && job_.lost.empty())) return std::nullopt;
  const RankSet lost = (job_.lost & members().set()) - closed_;
  // Unreachable ranks, and deaths that have failed a call already, are blamed first: other ranks
  // may have left because of them.
  if (const RankSet known = lost & (job_.culprits | job_.unreachable); !known.empty())
    return explain_loss(known, call);

  for (const auto& [ranks, close_info] : close_records_) {
    if (close_info.has_cause && close_info.history.latest < stall.sequence)
      return close_info.cause.passed_on();
  }
  RankSet missing;
  for (const int rank : stall.missing) missing.insert(members().job_rank(rank));
  if (missing.intersects(lost)) return explain_loss(missing & lost, call);

  // With no known peer, a receive from any source fails once all other members have left. A
  // collective (in NCCL, say) is assumed to wait for the lost ranks.
  const int peer = members().job_rank(stall.peer);
  const bool is_message = stall.is_message();
  const RankSet awaited = peer >= 0    ? RankSet{peer}
                          : is_message ? members().set() - RankSet{job_.rank}
                                       : lost;
  const RankSet left = is_message || is_replay(stall, call) ? lost | closed_ : lost;
  if (awaited.empty() || !left.includes(awaited) ||
      !is_drained(stall, !awaited.intersects(lost), now))
    return std::nullopt;
  if (awaited.intersects(lost)) return explain_loss(awaited & lost, call);
  for (const auto& [ranks, close_info] : close_records_) {
    if (close_info.has_cause && ranks.intersects(awaited)) return close_info.cause.passed_on();
  }
  return is_message ? closed_without_message(names(), peer)
                    : closed_without_replay(names(), peer, stall.sequence);
}

void Watchdog::follow_parent(const Watchdog& parent) {
  // Call 1 is the connect that opens a group.
  if (health_->failed() || stalls_.empty() || stalls_[0].sequence != 1) return;
  for (const auto& [ranks, close_info] : parent.close_records_) {
    if (close_info.has_cause && ranks.intersects(members().set()))
      return fail(close_info.cause.passed_on());
  }
  if (ancestry_.depth != parent.ancestry_.depth) return;
  if (const RankSet gone = parent.agreement_.withdrawn() & members().set(); !gone.empty())
    fail({ErrorCode::aborted, names().of(gone) + " gave up the shrink", gone, gone});
}

void Watchdog::follow_shrink(const Watchdog& other, Deadline now) {
  const ShrinkAgreement& shrink = other.agreement_;
  if (health_->failed() || shrink.has_begun() || !shrink.cause()) return;
  const bool is_own = &other == this;
  const Failure cause = is_own ? *shrink.cause() : shrink.cause()->passed_on();
  // An outer group, such as the one that the shrinking group was split from, is where ranks meet
  // again after the shrink. It fails only if its wait keeps the shrink from finishing.
  const bool is_outer = ancestry_.depth < other.ancestry_.depth;
  const bool is_inner = is_own || ancestry_.depth > other.ancestry_.depth;
  if ((shrink.outcome() && !is_inner) || (is_outer && cause.suspects.contains(job_.rank))) return;
  const RankSet shrinking =
      (is_inner ? shrink.joined() : shrink.joined() - shrink.withdrawn()) & members().set();

  // The shrinking ranks that have not made call `sequence`. They have done their part of the calls
  // that they did make, so those calls may still finish.
  const auto without_call = [&](uint64_t sequence) {
    RankSet ranks = shrinking;
    for (const auto& [after, paused] : paused_) {
      if (after.first == other.health_->group() && after.second >= sequence) ranks = ranks - paused;
    }
    return ranks;
  };
  if (is_own && !without_call(health_->recorder().latest()).empty()) return fail(cause);
  for (const Stall& stall : stalls_) {
    const int peer = members().job_rank(stall.peer);
    const Clock::duration lasted = std::min(stall.age(), now - shrink.first_join_time());
    if (stall.is_optional || (is_outer && lasted < kStuckAfter)) continue;
    // This rank may be waiting for a stopped rank. Fail at half the timeout, so that it can join
    // the shrink before the others exclude it.
    if (is_inner && stall.blocks && lasted >= health_->timeout_or_default({}) / 2)
      return fail(cause);
    if (shrinking.empty()) continue;
    const bool is_overdue = lasted >= kArrivalGrace + job_.response_timeout;
    if (stall.is_message()) {
      if ((stall.blocks || is_own) && (peer < 0 || shrinking.contains(peer)) && is_overdue)
        return fail(cause);
      continue;
    }
    const std::optional<Call> call = health_->recorder().find_call(stall.sequence);
    if (is_replay(stall, call) && peer >= 0 && shrinking.contains(peer) && is_overdue)
      return fail(cause);
    const bool needs_all = peer < 0 || stall.sequence == 1 || (call && needs_every_rank(*call));
    const RankSet absent = without_call(stall.sequence);
    if (needs_all ? !absent.empty() : absent.contains(peer)) return fail(cause);
  }
}

}  // namespace tutti
