#include "collective/health/membership.h"

#include <numeric>

namespace tutti {

Failure Failure::passed_on() const {
  constexpr std::string_view kPrefix = "in another communicator: ";
  Failure result = *this;
  if (!message.starts_with(kPrefix)) result.message.insert(0, kPrefix);
  return result;
}

std::shared_ptr<const Membership> Membership::whole_job(int size) {
  std::vector<int> everyone(size);
  std::iota(everyone.begin(), everyone.end(), 0);
  return std::make_shared<Membership>(std::move(everyone), size);
}

std::vector<int> Membership::ranks_of(const RankSet& job_ranks) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size(); ++rank) {
    if (job_ranks.contains(job_ranks_[rank])) ranks.push_back(rank);
  }
  return ranks;
}

Error Membership::localise(const Failure& failure) const {
  const std::vector<int> job_ranks = failure.culprits.list();
  const std::vector<int> ranks = ranks_of(failure.culprits);
  const bool numbers_differ =
      ranks.size() < job_ranks.size() ||
      std::any_of(ranks.begin(), ranks.end(), [&](int rank) { return job_ranks_[rank] != rank; });
  std::string message = failure.message;
  const std::string line = "\n  at fault in the job   " + describe_ranks(job_ranks);
  if (numbers_differ && !message.ends_with(line)) message += line;
  return {failure.code, message, ranks, job_ranks};
}

Error Membership::with_job_ranks(const Error& error) const {
  Failure failure{error.code(), message_of(error)};
  for (const int rank : error.ranks()) {
    if (rank >= 0 && rank < size()) failure.culprits.insert(job_ranks_[rank]);
  }
  return localise(failure);
}

}  // namespace tutti
