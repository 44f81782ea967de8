#pragma once

#include <array>
#include <atomic>

#include "cuda/kernels/kernels.h"

namespace tutti::cuda {

// The right to one of LocalFold's tallies, on every GPU, for kernels that run one after another.
class TallyLease {
 public:
  TallyLease() {
    while (index_ >= 0 && taken_[index_].exchange(true)) --index_;
  }
  TallyLease(const TallyLease&) = delete;
  TallyLease& operator=(const TallyLease&) = delete;
  ~TallyLease() {
    if (index_ >= 0) taken_[index_] = false;
  }

  // -1 if all were taken.
  int index() const { return index_; }

 private:
  // Each publishes that its last holder's kernels have ended.
  static inline std::array<std::atomic<bool>, LocalFold::kTallies> taken_{};
  int index_ = LocalFold::kTallies - 1;
};

}  // namespace tutti::cuda
