#pragma once

// Translates between the two numberings of a rank: in the job, which monitors use, and in a group,
// which the program sees.

#include <memory>
#include <string>

#include "core/error.h"
#include "core/rank_set.h"

namespace tutti {

// An error with the job's rank numbers, in the form that passes between ranks and between groups.
struct Failure {
  ErrorCode code = ErrorCode::system;
  std::string message;
  RankSet culprits{};
  RankSet suspects{};  // Ranks that have missed a deadline. A shrink does not wait long for them.

  static Failure of(const Error& error) {
    return {error.code(), message_of(error), RankSet(error.job_ranks())};
  }
  // This failure, reworded as the cause of another group's failure.
  Failure passed_on() const;

  template <class Archive>
  void fields(Archive& archive) {
    archive(code, message, culprits, suspects);
  }
};

// The ranks of a group, by their numbers in the job.
class Membership {
 public:
  Membership(std::vector<int> job_ranks, int job_size)
      : job_ranks_(std::move(job_ranks)), set_(job_ranks_), job_size_(job_size) {}
  static std::shared_ptr<const Membership> whole_job(int size);

  int size() const { return static_cast<int>(job_ranks_.size()); }
  int job_size() const { return job_size_; }
  const std::vector<int>& job_ranks() const { return job_ranks_; }
  const RankSet& set() const { return set_; }

  // A negative number (any rank, or an unknown one) is returned unchanged.
  int job_rank(int rank) const { return rank < 0 ? rank : job_ranks_[rank]; }
  // The group's own numbers for those of `job_ranks` that are members, ascending.
  std::vector<int> ranks_of(const RankSet& job_ranks) const;

  // Both return an Error that lists its ranks in both numberings. `error` has the group's numbers.
  Error localise(const Failure& failure) const;
  Error with_job_ranks(const Error& error) const;

 private:
  std::vector<int> job_ranks_;
  RankSet set_;
  int job_size_;
};

}  // namespace tutti
