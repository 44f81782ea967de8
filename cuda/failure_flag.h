#pragma once

#include "collective/host_comm.h"

namespace tutti::cuda {

// A failure releases a rank's streams. The calls that are queued on them then hand undefined data
// to the host's other ranks, by whatever route, before those hear of the failure. So the rank first
// sets a flag that they share, which `Health::check_thoroughly` sees.
class FailureFlag final : private WatchedWait {
 public:
  // `host_comm` must have a `failure_flag`.
  explicit FailureFlag(HostComm& host_comm)
      : flag_(*host_comm.failure_flag()),
        rank_(host_comm.rank()),
        time_to_announce_(host_comm.health()->time_to_announce()),
        registration_(*host_comm.health(), *this) {}

 private:
  void warn_peers() override {
    int none = 0;
    flag_.compare_exchange_strong(none, rank_ + 1);
  }
  std::optional<Error> pending_error() override {
    const int rank = flag_ - 1;
    if (rank < 0) return std::nullopt;
    return Error(ErrorCode::peer_lost, fmt::format("rank {} gave up", rank), {rank});
  }
  // That rank may have ended before it could announce its failure.
  std::optional<Error> found_error() override {
    if (flag_ == 0) return std::nullopt;
    if (!first_seen_) first_seen_ = Clock::now();
    return Clock::now() - *first_seen_ > time_to_announce_ ? pending_error() : std::nullopt;
  }

  std::atomic<int>& flag_;  // 0, or one more than the first rank that failed.
  int rank_;
  milliseconds time_to_announce_;
  std::optional<Deadline> first_seen_;
  WaitRegistration registration_;
};

}  // namespace tutti::cuda
