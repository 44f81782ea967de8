#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>

#include "core/backoff.h"

namespace tutti {

// A futex on which threads of any process sleep until a writer rings. Zeroed shared memory is a
// valid Doorbell.
//
// No fence orders `ring` after the writer's store, so a wake-up can be missed. That delays the
// waiter only by its first and shortest sleep, whereas a fence would slow every message.
class Doorbell {
 public:
  // Sleeps for at most `time`, unless `is_ready()`.
  template <class IsReady>
  void sleep(microseconds time, IsReady is_ready) {
    asleep_.store(1);
    const timespec limit{time / 1s, (time % 1s).count() * 1000};
    if (!is_ready()) syscall(SYS_futex, &asleep_, FUTEX_WAIT, 1, &limit);
  }

  void ring() {
    if (asleep_.load(std::memory_order_relaxed) != 0 && asleep_.exchange(0) != 0) {
      syscall(SYS_futex, &asleep_, FUTEX_WAKE, INT_MAX);
    }
  }

 private:
  std::atomic<uint32_t> asleep_{0};  // Publishes nothing: the awaited data has its own flag.
};

}  // namespace tutti
