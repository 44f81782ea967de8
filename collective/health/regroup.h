#pragma once

#include <variant>

#include "collective/health/notice.h"

namespace tutti {

struct Survivors {
  std::vector<int> ranks;
  int rivals = 0;  // How many of those left out may still be running.
};

// How the ranks of a failed group agree on who goes on. It has no leader, so any rank may die at
// any point.
//
// Each rank proposes whom to leave out, and takes in the others' proposals, so its own only grows.
// It decides once all that it keeps have proposed the same. A rank that has decided proposes no
// more, so the others either adopt its decision or leave it out.
class Regroup {
 public:
  using Outcome = std::variant<Survivors, Error>;

  Regroup(int rank, int ranks) : rank_(rank), members_(ranks) {}

  // `suspects` have already missed a deadline, and get little time to come. `rivals` are ranks
  // outside the group that may yet claim to be the job.
  void begin(std::vector<int> suspects, int rivals, milliseconds timeout, Deadline now);
  void hear(const Notice& notice, const std::vector<Witness>& witnesses, const Tell& tell);
  void tick(const std::vector<Witness>& witnesses, const Tell& tell, Deadline now);
  void withdraw(const Error& reason, const Tell& tell);

  const std::optional<Outcome>& outcome() const { return outcome_; }

 private:
  struct Member {
    bool left_out = false;
    bool withdrawn = false;
    std::optional<std::vector<int>> proposal;
  };

  void leave_out_the_departed(const std::vector<Witness>& witnesses);
  void leave_out_the_late(Deadline now);
  std::vector<int> left_out() const;
  std::vector<int> rivals_among(const std::vector<int>& ranks,
                                const std::vector<Witness>& witnesses) const;
  void decide(const std::vector<int>& left_out, const std::vector<Witness>& witnesses,
              const Tell& tell);

  int rank_;
  std::vector<Member> members_;
  bool begun_ = false;
  std::vector<int> suspects_;
  int outside_rivals_ = 0;
  Deadline suspects_due_{};
  Deadline all_due_{};
  Deadline settled_{};  // When the latest proposal has had time to be answered.
  std::optional<Outcome> outcome_;
};

}  // namespace tutti
