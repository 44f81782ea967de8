#pragma once

#include <deque>

#include "collective/health/shrink_agreement.h"
#include "collective/health/status_round.h"
#include "core/log.h"

namespace tutti {

class Overlay;

// Where a group comes from.
struct Ancestry {
  uint64_t parent = 0;  // None for the job's first.
  int depth = 0;        // A split or a subgroup is one deeper than its parent, and a shrink is not.
  std::shared_ptr<const Membership> outermost;  // Of its nearest ancestor of depth 0, or its own.
};

// The monitor's work for one group: turns stalls into questions, and answers into failures.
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
  void tick(Deadline now);

  // Fails this group if it waits for a rank that has gone to shrink `other`, which may be itself.
  void follow_shrink(const Watchdog& other, Deadline now);
  // The same for a group that is being opened, and a rank that has given its `parent` up.
  void follow_parent(const Watchdog& parent);

  void fail(const Failure& failure);
  // Tells the other ranks of a failure, unless it came from them.
  void announce_failure();
  bool has_announced() const { return failure_is_known_ && health_->failed(); }
  // The group's failure, as the other ranks are told it.
  Failure failure() const;
  // This rank is leaving the group.
  void close(const std::optional<Failure>& cause);
  // Fails the group here. The others finish the calls that this rank has made.
  void fail_to_shrink();
  // Tells them that this rank makes no call here until `shrinking` has been shrunk.
  void pause_for(uint64_t shrinking);
  // Forgets such news about groups that are not open here.
  void forget_pauses(const std::function<bool(uint64_t group)>& is_open);
  // Whether the wait is one that only closing ranks could end.
  bool is_stuck_closing(const Stall& stall) const;

 private:
  using Purpose = StatusRound::Purpose;
  struct Query {
    uint64_t sequence;
    uint64_t signature;
  };
  // The rounds of one urgency.
  struct RoundState {
    uint64_t latest = 0;
    Deadline next_allowed{};
  };

  const Membership& members() const { return *health_->members(); }
  RankNames names() const { return {job_, members()}; }
  void publish(Topic topic, uint64_t number, uint64_t detail, std::string payload = {});
  void handle_round(const Statement& statement, Deadline now);

  bool is_drained(const Stall& stall, bool all_closed, Deadline now);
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
  std::map<int, Deadline> departure_noticed_;  // When an awaited rank was first seen to have left.
  // The ranks that have gone to shrink, by that group and by their last call in this one.
  std::map<std::pair<uint64_t, uint64_t>, RankSet> paused_;

  std::deque<Query> queries_;  // Recent ones, this rank's too.
  std::optional<StatusRound> round_;
  std::array<RoundState, 2> rounds_;  // Routine, and urgent.
  std::optional<uint64_t> warned_;    // The call that the last warning was about.

  RankSet suspects_;
  bool failure_is_known_ = false;
  ShrinkAgreement agreement_;
};

}  // namespace tutti
