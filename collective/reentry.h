#pragma once

#include "collective/health/health.h"
#include "collective/plan.h"

namespace tutti {

// Marks a thread that may be running the program's reduce function. A call from there to the same
// communicator would wait for itself.
class Reentry {
 public:
  Reentry(const Health& health, const Plan& plan) : is_marked_(plan.function != nullptr) {
    if (!is_marked_) return;
    outer_ = std::exchange(innermost_, &health);
    ever_marked_.store(true, std::memory_order_relaxed);
  }
  Reentry(const Reentry&) = delete;
  Reentry& operator=(const Reentry&) = delete;
  ~Reentry() {
    if (is_marked_) innermost_ = outer_;
  }

  static bool is_inside(const Health& health) {
    return ever_marked_.load(std::memory_order_relaxed) && innermost_ == &health;
  }

 private:
  // Reading a thread-local variable is slow in a shared library. This flag lets a program with no
  // reduce function skip that read.
  static inline std::atomic<bool> ever_marked_{false};
  static inline thread_local const Health* innermost_ = nullptr;

  bool is_marked_;
  const Health* outer_ = nullptr;
};

}  // namespace tutti
