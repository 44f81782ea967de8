#pragma once

// The per-group part of the monitor, which decides when a wait is a failure.
//
// At each tick the watchdog checks every stall of its group, from the cheapest test to the dearest:
//  - The awaited rank is lost or has closed the group: fail with no round (peer_loss.cc).
//  - The wait has lasted kQueryAfter: flood a query with the call's number and signature. A member
//    with another signature for that number starts a status round.
//  - The wait has timed out, seen a wrong signature or lost its connection: start a status round.
// When a round ends, its root diagnoses the reports, and floods the failure if it finds one.

#include <deque>

#include "collective/health/shrink_agreement.h"
#include "collective/health/status_round.h"
#include "core/log.h"

namespace tutti {

class Overlay;

// A group's place in the tree of splits and shrinks.
struct Ancestry {
  uint64_t parent = 0;  // 0 for the job's first group.
  int depth = 0;        // A split or a subgroup adds one to its parent's; a shrink does not.
  std::shared_ptr<const Membership> outermost;  // Of its nearest ancestor of depth 0, or its own.
};

class Watchdog {
 public:
  struct Context {
    const JobView& job;
    Publisher& publisher;
    Overlay& overlay;
    MaybeAliveRule maybe_alive_rule;
    Log log;
  };

  Watchdog(const Context& context, std::shared_ptr<Health> health, Ancestry ancestry);

  Health& health() const { return *health_; }
  const Ancestry& ancestry() const { return ancestry_; }
  ShrinkAgreement& agreement() { return agreement_; }
  const std::vector<Stall>& stalls() const { return stalls_; }

  void handle(const Statement& statement, Deadline now);
  void handle(const Reports& reports, Deadline now);
  // Before a tick, while the group that this one is made from is open here.
  void note_parent(const Watchdog& parent) { closed_parent_ = parent.closed_; }
  void tick(Deadline now);

  // Fails this group if it waits for a rank that is busy shrinking `other`, which may be this
  // group.
  void follow_shrink(const Watchdog& other, Deadline now);
  // Fails this group while it is being opened, if a member has abandoned `parent` or its shrink and
  // so will never come.
  void follow_parent(const Watchdog& parent);

  void fail(const Failure& failure);
  // Tells the other ranks of a failure, unless it came from them.
  void announce_failure();
  bool has_announced() const { return failure_is_known_ && health_->failed(); }
  // The group's failure, as it is sent to the other ranks.
  Failure failure() const;
  // Announces that this rank leaves the group. `cause` is another group's failure, if that is why.
  void close(const std::optional<Failure>& cause);
  // Fails the group for a shrink. If it was healthy, no failure is flooded, so that the other ranks
  // can finish the calls that this rank has already made.
  void fail_to_shrink();
  // Announces that this rank makes no call on this group until group `shrinking` has been shrunk.
  void pause_for(uint64_t shrinking);
  // Drops other ranks' pauses for groups that are not open on this rank.
  void forget_pauses(const std::function<bool(uint64_t group)>& is_open);
  // Whether this rank is closing the group, and has long waited in a send or receive with a rank
  // that is still there. If that rank is stuck likewise, the two are deadlocked.
  bool is_stuck_closing(const Stall& stall) const;

 private:
  using Purpose = StatusRound::Purpose;
  struct Query {
    uint64_t sequence;
    uint64_t signature;
  };
  // The numbering and the rate limit of status rounds of one urgency.
  struct RoundState {
    uint64_t latest = 0;
    Deadline next_allowed{};
  };

  const Membership& members() const { return *health_->members(); }
  RankNames names() const { return {job_, members()}; }
  void publish(Topic topic, uint64_t number, uint64_t detail, std::string payload = {});
  void handle_round(const Statement& statement, Deadline now);

  bool is_drained(const Stall& stall, bool all_closed, Deadline now);
  Failure explain_loss(const RankSet& lost, const std::optional<Call>& call) const;
  std::optional<Failure> diagnose_peer_loss(const Stall& stall, const std::optional<Call>& call,
                                            Deadline now);
  std::optional<Purpose> round_purpose_for(const Stall& stall,
                                           const std::optional<Call>& call) const;
  void check_stall(const Stall& stall, Deadline now);
  void compare_queries(Deadline now);

  void begin_round(Purpose purpose, uint64_t sequence, int peer, Deadline now);
  void start_attempt(Deadline now);
  void advance_round(Deadline now);
  void diagnose(const Stall& stall, const StatusRound& round, const JobStatus& status);

  const JobView& job_;
  Publisher& publisher_;
  Overlay& overlay_;
  Log log_;
  std::shared_ptr<Health> health_;
  Ancestry ancestry_;
  std::vector<Stall> stalls_;

  std::vector<CloseRecord> close_records_;
  RankSet closed_;
  RankSet closed_parent_;
  std::map<int, Deadline> departure_noticed_;  // When an awaited rank was first seen to be gone.
  // Ranks that are busy with a shrink, by the shrinking group and by their last call in this group.
  std::map<std::pair<uint64_t, uint64_t>, RankSet> paused_;

  std::deque<Query> queries_;  // Recent ones, this rank's too.
  std::optional<StatusRound> round_;
  std::array<RoundState, 2> rounds_;  // Routine, and urgent.
  std::optional<uint64_t> warned_;    // The call that the last warning was about.

  RankSet suspects_;
  bool failure_is_known_ = false;  // The other ranks need no announcement.
  ShrinkAgreement agreement_;
};

}  // namespace tutti
