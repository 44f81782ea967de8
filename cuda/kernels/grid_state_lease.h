#pragma once

#include <array>
#include <atomic>

#include "cuda/kernels/local.h"

namespace tutti::cuda {

// Reserves one of the GridStates of the local reduce kernel, at the same index on every GPU. The
// holder's kernels must run one after another.
class GridStateLease {
 public:
  GridStateLease() {
    while (index_ >= 0 && taken_[index_].exchange(true)) --index_;
  }
  GridStateLease(const GridStateLease&) = delete;
  GridStateLease& operator=(const GridStateLease&) = delete;
  ~GridStateLease() {
    if (index_ >= 0) taken_[index_] = false;
  }

  // -1 if all were taken.
  int index() const { return index_; }

 private:
  // Clearing an entry publishes that its holder's kernels have ended.
  static inline std::array<std::atomic<bool>, LocalReduceArgs::kGridStates> taken_{};
  int index_ = LocalReduceArgs::kGridStates - 1;
};

}  // namespace tutti::cuda
