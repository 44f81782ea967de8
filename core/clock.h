#pragma once

#include <algorithm>
#include <chrono>
#include <string>

#include <fmt/core.h>

namespace tutti {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;
using std::chrono::milliseconds;
using namespace std::chrono_literals;

// Longer timeouts are cut to this, so that adding one to the clock cannot overflow.
inline constexpr milliseconds kLongestTimeout = 24h * 365;

inline milliseconds time_left(Deadline deadline) {
  return std::max(0ms, std::chrono::ceil<milliseconds>(deadline - Clock::now()));
}

inline std::string describe(milliseconds time) {
  return time % 1s == 0ms ? fmt::format("{}s", time / 1s) : fmt::format("{}ms", time.count());
}

}  // namespace tutti
