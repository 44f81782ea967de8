#pragma once

#include <array>
#include <atomic>

#include "cuda/kernels/local.h"

namespace tutti::cuda {

// The right to one of a GPU's GridStates, the same on every GPU, for kernels that run one after
// another.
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
  // Each publishes that its last holder's kernels have ended.
  static inline std::array<std::atomic<bool>, LocalReduceArgs::kGridStates> taken_{};
  int index_ = LocalReduceArgs::kGridStates - 1;
};

}  // namespace tutti::cuda
