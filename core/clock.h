#pragma once

#include <algorithm>
#include <chrono>
#include <optional>
#include <string>

#include <fmt/format.h>

#include "core/wait_hook.h"

namespace tutti {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;
using std::chrono::milliseconds;
using namespace std::chrono_literals;

// Longer timeouts are cut to this, so that adding one to the clock cannot overflow.
inline constexpr milliseconds kMaxTimeout = 24h * 365;

inline milliseconds time_left(Deadline deadline) {
  return std::max(0ms, std::chrono::ceil<milliseconds>(deadline - Clock::now()));
}

// Counts the time for which the process runs. The owner must call `elapsed` often: a long gap
// between two calls is taken to mean that the process was stopped, as when a scheduler suspends the
// job.
class RunningClock {
 public:
  Clock::duration elapsed(Deadline now = Clock::now()) {
    if (last_sample_) elapsed_ += std::min<Clock::duration>(now - *last_sample_, kMaxGap);
    last_sample_ = now;
    return elapsed_;
  }

 private:
  static constexpr milliseconds kMaxGap = 250ms;

  std::optional<Deadline> last_sample_;
  Clock::duration elapsed_{};
};

// A deadline that does not run while the process is stopped.
class Countdown {
 public:
  explicit Countdown(milliseconds time) : end_(time) { clock_.elapsed(); }

  milliseconds left() const {
    return std::max(0ms, std::chrono::ceil<milliseconds>(end_ - clock_.elapsed()));
  }
  bool is_over() const { return left() == 0ms; }
  // How long the caller may sleep without the gap counting as a stopped process. It runs the
  // thread's WaitHook, which may throw.
  milliseconds next_sleep() const {
    WaitHook::run();
    return std::min(left(), 100ms);
  }
  void shorten_to(milliseconds time) { end_ = std::min(end_, clock_.elapsed() + time); }

 private:
  mutable RunningClock clock_;
  Clock::duration end_;
};

inline std::string describe(milliseconds time) {
  return time % 1s == 0ms ? fmt::format("{}s", time / 1s) : fmt::format("{}ms", time.count());
}

}  // namespace tutti
