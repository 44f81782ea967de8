#pragma once

// Waits for a peer that has no way to wake this thread.

#include <algorithm>
#include <thread>

#include "collective/health/waiter.h"

namespace tutti {

// Bounds how late a poll notices that its wait is over.
inline constexpr microseconds kMaxPollInterval = 1ms;

inline void sleep_between_polls(microseconds time) {
  std::this_thread::sleep_for(std::min(time, kMaxPollInterval));
}

// Returns once `is_done()`. The watchdog sees the wait: it throws if the communicator fails, and
// the error names `peer` if the call times out.
template <class Predicate>
void poll_until(Health& health, const Call& call, int peer, Predicate is_done) {
  for (Waiter waiter(health, call); !is_done();) sleep_between_polls(waiter.pause(peer));
}

}  // namespace tutti
