#pragma once

#include <sched.h>

#include <algorithm>

#include "core/clock.h"

namespace tutti {

using std::chrono::microseconds;

// The pace of a wait: spin, then yield, then sleep for longer and longer.
class Backoff {
 public:
  // With more ranks than cores, spinning only keeps the awaited rank from running.
  explicit Backoff(bool oversubscribed) : oversubscribed_(oversubscribed) {}

  // Returns how long the caller may sleep, or zero after a spin or a yield.
  microseconds next() {
    if (!oversubscribed_ && ++spins_ % kSpinsPerClockRead != 0 && phase_ == Phase::spin) {
      relax();
      return 0us;
    }
    const Deadline now = Clock::now();
    if (start_ == Deadline()) start_ = now;
    clock_read_ = now;
    const auto waited = std::chrono::duration_cast<microseconds>(now - start_);
    if (waited > (oversubscribed_ ? 200us : 2000us))
      return std::min<microseconds>(waited / 4, kMaxSleep);
    if (!oversubscribed_ && waited <= 100us) return 0us;
    phase_ = Phase::yield;
    return try_yield(now) ? 0us : 200us;
  }

  // How long the wait has been. Unless `exact`, as of the last look at the clock.
  Clock::duration waited(bool exact) const { return (exact ? Clock::now() : clock_read_) - start_; }
  void reset() { *this = Backoff(oversubscribed_); }

 private:
  enum class Phase : uint8_t { spin, yield };
  static constexpr unsigned kSpinsPerClockRead = 16;
  // Bounds what a missed wake-up costs, and how long a failure takes to be noticed.
  static constexpr microseconds kMaxSleep = 10ms;

  // A yield to a busy stranger costs its whole time slice, where a sleeper would be woken at once.
  // Among many ranks some yields are slow by chance, so only a run of them makes a thread abstain.
  static bool try_yield(Deadline now) {
    constexpr int kSlow = 32;  // So many quick yields make up for a slow one.
    constexpr int kMax = 3 * kSlow;
    thread_local Deadline again_at{};
    thread_local int losses = 0;
    if (now < again_at) return false;
    sched_yield();
    losses += Clock::now() - now > 1ms ? kSlow : -1;
    if (losses > kMax) again_at = now + 100ms;
    losses = std::clamp(losses, 0, kMax);
    return true;
  }

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  bool oversubscribed_;
  Phase phase_ = Phase::spin;
  unsigned spins_ = 0;
  Deadline start_{};
  Deadline clock_read_{};
};

}  // namespace tutti
