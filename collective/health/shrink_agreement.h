#pragma once

#include <variant>

#include "collective/health/job_view.h"

namespace tutti {

// What a rank knows of those that it would go on without.
struct ExcludedRanks {
  RankSet all;
  RankSet withdrawn;
  const JobView& job;
  bool is_voted_against;  // Some rank has voted to go on without this one.
};

// The absentees that the survivors must outnumber: all but those whose death is proven. A rank that
// has been voted against accepts no proof, since the dead may have gone on, and finished.
RankSet find_maybe_alive(const ExcludedRanks& excluded);
using MaybeAliveRule = RankSet (*)(const ExcludedRanks&);

// The group that the survivors of `group` form.
uint64_t id_of_survivors(uint64_t group, const RankSet& survivors);

// One call of shrink. If a rank fails before the new group is open, that group is shrunk in turn.
struct ShrinkChain {
  std::vector<uint64_t> groups;    // The first is the one that the program shrinks.
  std::shared_ptr<Health> caller;  // Has that group's members. Failing it ends the call.
  bool is_voted_against = false;
};

// How the ranks of a failed group agree on who goes on. It has no leader, so any rank may die at
// any point.
//
// A rank votes once all that it would keep have joined, and only if they are a majority. It takes
// in the others' votes, so the set that it leaves out only grows. It decides once all that it keeps
// have voted the same. A rank that has decided votes no more, so the others either adopt its
// decision or leave it out.
//
// Two sets with no rank in common cannot both go on. For that, the later would need the earlier's
// deaths proven, and such a proof comes after the earlier's votes, which make it void.
class ShrinkAgreement {
 public:
  using Outcome = std::variant<RankSet, Failure>;  // The survivors, or why this rank is none.

  ShrinkAgreement(const JobView& job, Publisher& publisher, const Health& health,
                  MaybeAliveRule rule)
      : job_(job), publisher_(publisher), health_(health), rule_(rule) {}

  void begin(std::shared_ptr<ShrinkChain> chain, const Failure& cause, Deadline now);
  // `statement` is about this group.
  void handle(const Statement& statement, Deadline now);
  // A vote or a decision that leaves this rank out, in any group.
  void handle_exclusion(const Statement& statement);
  void tick(const RankSet& closed, Deadline now);
  void withdraw(const Failure& reason);

  bool has_begun() const { return chain_ != nullptr; }
  const std::optional<Outcome>& outcome() const { return outcome_; }
  const RankSet& joined() const { return joined_; }
  const RankSet& withdrawn() const { return withdrawn_; }
  // What made the first of those join.
  const std::optional<Failure>& cause() const { return cause_; }
  Deadline first_join_time() const { return first_join_time_; }

 private:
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

  std::shared_ptr<ShrinkChain> chain_;
  Deadline join_deadline_{};
  Deadline last_activity_{};  // Deadlines run from here, and so grow with the job.
  std::optional<Deadline> in_minority_since_;
  std::optional<RankSet> own_vote_;
  std::optional<Outcome> outcome_;
};

}  // namespace tutti
