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

  // How long the wait has lasted. Unless `exact`, only up to the last clock read in `next`.
  Clock::duration waited(bool exact) const { return (exact ? Clock::now() : clock_read_) - start_; }
  void reset() { *this = Backoff(oversubscribed_); }

  // One turn of a spin.
  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // `yield` does nothing on cores without SMT, such as Neoverse.
#endif
  }

 private:
  enum class Phase : uint8_t { spin, yield };
  static constexpr unsigned kSpinsPerClockRead = 16;
  // Bounds what a missed wake-up costs, and how long a failure takes to be noticed.
  static constexpr microseconds kMaxSleep = 10ms;

  // Yielding to an unrelated busy thread costs that thread's whole time slice, whereas a sleeping
  // thread is woken at once. So after several slow yields, return false for a while and let the
  // caller sleep. One slow yield is not enough: among many ranks some are slow by chance.
  static bool try_yield(Deadline now) {
    constexpr int kSlow = 32;  // The penalty for a slow yield. A quick one takes off 1.
    constexpr int kMax = 3 * kSlow;
    thread_local Deadline again_at{};
    thread_local int penalty = 0;
    if (now < again_at) return false;
    sched_yield();
    penalty += Clock::now() - now > 1ms ? kSlow : -1;
    if (penalty > kMax) again_at = now + 100ms;
    penalty = std::clamp(penalty, 0, kMax);
    return true;
  }

  bool oversubscribed_;
  Phase phase_ = Phase::spin;
  unsigned spins_ = 0;
  Deadline start_{};
  Deadline clock_read_{};
};

}  // namespace tutti
