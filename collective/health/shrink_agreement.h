#pragma once

// The consensus protocol behind `shrink`: the members of a failed group agree on who survives. It
// has no leader, so any rank may die at any point.
//
// 1. Join. A rank that calls shrink publishes `joined`.
// 2. Vote. A rank excludes the members that are lost, have closed the group, have withdrawn or are
//    too late. It publishes that set once all the others have joined, provided that they outnumber
//    the excluded ranks that may be alive. A rank that stays in the minority withdraws.
// 3. Converge. A rank adds the exclusions in the votes of ranks that it keeps, and votes again. Its
//    set only grows, so the votes converge.
// 4. Decide. A rank decides once all the ranks that it keeps have cast the same vote. It votes no
//    more, so the others either adopt its decision or exclude it.
//
// There is no split brain. Two disjoint sets cannot each outnumber the other, unless the later one
// discounts the earlier one's ranks as proven dead. But a proof of death arrives after all that the
// dead rank said (overlay.h), including its vote against the later set, and a rank that has been
// voted against accepts no proof.

#include <variant>

#include "collective/health/job_view.h"

namespace tutti {

// What a rank knows about the ranks that it would exclude.
struct ExcludedRanks {
  RankSet all;
  RankSet withdrawn;
  const JobView& job;
  bool is_voted_against;  // Some rank has voted to exclude this one.
};

// The excluded ranks that the survivors must outnumber: all but the proven dead. A rank that has
// been voted against counts those too, since they may have shrunk without it and finished the job.
RankSet find_maybe_alive(const ExcludedRanks& excluded);
// Replaceable, so that a test can show that a laxer rule is caught.
using MaybeAliveRule = RankSet (*)(const ExcludedRanks&);

// The ID of the group that the survivors of `group` form.
uint64_t id_of_survivors(uint64_t group, const RankSet& survivors);

// One call of shrink. If a rank fails before the survivors' group is open, that group is shrunk in
// turn, so one call may run a chain of agreements.
struct ShrinkChain {
  std::vector<uint64_t> groups;    // The first is the one that the program shrinks.
  std::shared_ptr<Health> caller;  // Has that group's members. Failing it ends the call.
  bool is_voted_against = false;
};

// One rank's state in one group's agreement. It collects the others' statements even before this
// rank calls `begin`.
class ShrinkAgreement {
 public:
  using Outcome = std::variant<RankSet, Failure>;  // The survivors, or why this rank is not one.

  ShrinkAgreement(const JobView& job, Publisher& publisher, const Health& health,
                  MaybeAliveRule rule)
      : job_(job), publisher_(publisher), health_(health), rule_(rule) {}

  void begin(std::shared_ptr<ShrinkChain> chain, const Failure& cause, Deadline now);
  // `statement` is about this group.
  void handle(const Statement& statement, Deadline now);
  // A vote or a decision that leaves this rank out, in any group.
  void handle_exclusion(const Statement& statement);
  // Votes or decides, if it can. `closed` has the members that have closed the group.
  void tick(const RankSet& closed, Deadline now);
  void withdraw(const Failure& reason);

  bool has_begun() const { return chain_ != nullptr; }
  const std::optional<Outcome>& outcome() const { return outcome_; }
  const RankSet& joined() const { return joined_; }
  const RankSet& withdrawn() const { return withdrawn_; }
  // The failure in the first `joined` statement to arrive, and when that arrived.
  const std::optional<Failure>& cause() const { return cause_; }
  Deadline first_join_time() const { return first_join_time_; }

 private:
  // One proposed set of exclusions, and the ranks that have voted for it or decided on it.
  struct Ballot {
    RankSet excluded;
    RankSet voters;
    RankSet deciders;
  };

  const RankSet& members() const { return health_.members()->set(); }
  Failure exclusion_failure() const;
  RankSet find_excluded(const RankSet& closed, Deadline now);
  bool has_majority(const RankSet& survivors, Deadline now);
  void publish(Topic topic, const RankSet& excluded);

  const JobView& job_;
  Publisher& publisher_;
  const Health& health_;
  MaybeAliveRule rule_;

  RankSet joined_;
  RankSet withdrawn_;
  RankSet suspects_;
  std::optional<Failure> cause_;
  Deadline first_join_time_{};
  std::map<uint64_t, Ballot> ballots_;  // By the hash of whom they exclude.
  bool is_voted_against_ = false;

  std::shared_ptr<ShrinkChain> chain_;  // Null until this rank joins.
  Deadline join_deadline_{};
  Deadline last_activity_{};  // Late ranks are excluded only once statements stop coming.
  std::optional<Deadline> in_minority_since_;
  std::optional<RankSet> own_vote_;  // The ranks that this rank last voted to exclude.
  std::optional<Outcome> outcome_;
};

}  // namespace tutti
