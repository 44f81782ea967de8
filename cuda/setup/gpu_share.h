#pragma once

#include <bit>
#include <map>
#include <mutex>

#include "cuda/setup/route_choice.h"

namespace tutti::cuda {

// How much of a GPU a communicator's kernels may fill. Ranks may call several communicators in
// different orders, so the waiting kernels of any kMaxWaitingGroups must fit on it together.
//
// A rank with a GPU to itself needs few blocks, and takes an equal share. Threads that share a GPU
// are bound by its memory, and gain by every block. Their first communicator takes half of the GPU,
// the next a quarter, and so on.
class GpuShare {
 public:
  GpuShare(std::span<const GpuPeerInfo> ranks, int rank)
      : gpu_(ranks[rank].gpu), ranks_per_gpu_(max_ranks_per_gpu(ranks)) {
    const auto is_beside = [&](const GpuPeerInfo& other) {
      return are_same_gpu_threads(other, ranks[rank]);
    };
    // The ranks take the least of their shares, so one thread holds a place for all.
    if (ranks_per_gpu_ == 1 || std::any_of(ranks.begin(), ranks.begin() + rank, is_beside)) return;
    const std::lock_guard lock(places().mutex);
    uint32_t& taken = places().taken[gpu_];
    place_ = std::countr_one(taken);
    if (place_ < kLastPlace) taken |= held_ = 1U << place_;
  }
  GpuShare(const GpuShare&) = delete;
  GpuShare& operator=(const GpuShare&) = delete;
  ~GpuShare() {
    const std::lock_guard lock(places().mutex);
    places().taken[gpu_] &= ~held_;
  }

  double blocks_per_processor() const {
    constexpr double kResident = 2;  // See TUTTI_KERNEL.
    if (ranks_per_gpu_ == 1) return kResident / kMaxWaitingGroups;
    return kResident / (2U << place_) / ranks_per_gpu_;
  }

 private:
  static constexpr int kLastPlace = kMaxWaitingGroups - 1;  // Any number may have it.

  struct Places {
    std::mutex mutex;
    std::map<std::array<char, 16>, uint32_t> taken;  // By GPU, as bits.
  };
  // Never destroyed, since a communicator may be at exit.
  static Places& places() {
    static auto* places = new Places;
    return *places;
  }

  std::array<char, 16> gpu_;
  int ranks_per_gpu_;
  int place_ = 0;
  uint32_t held_ = 0;
};

}  // namespace tutti::cuda
