#pragma once

#include <atomic>

#include "core/error.h"

namespace tutti {

// Goes up in each forked child. It publishes nothing.
inline std::atomic<unsigned> forks{0};

// Detects use in a forked child, which has a copy of the parent's objects but none of its threads.
class ForkGuard {
 public:
  bool is_inherited() const { return forks.load(std::memory_order_relaxed) != forks_; }
  void throw_if_inherited() const {
    if (is_inherited())
      fail(ErrorCode::unsupported, "a forked child cannot use its parent's communicator");
  }

 private:
  unsigned forks_ = forks.load(std::memory_order_relaxed);
};

}  // namespace tutti
