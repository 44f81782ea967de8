#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>

#include "core/backoff.h"

namespace tutti {

// Lets threads of any process sleep until a writer has news. It works in zeroed shared memory.
//
// No fence orders `ring` after the writer's store. A ring missed that way costs the first and
// shortest sleep; a fence would cost every message.
class Doorbell {
 public:
  // Sleeps for at most `time`, unless `has_news()`.
  template <class HasNews>
  void sleep(microseconds time, HasNews has_news) {
    asleep_.store(1);
    const timespec limit{time / 1s, (time % 1s).count() * 1000};
    if (!has_news()) syscall(SYS_futex, &asleep_, FUTEX_WAIT, 1, &limit);
  }

  void ring() {
    if (asleep_.load(std::memory_order_relaxed) != 0 && asleep_.exchange(0) != 0) {
      syscall(SYS_futex, &asleep_, FUTEX_WAKE, INT_MAX);
    }
  }

 private:
  std::atomic<uint32_t> asleep_{0};  // Publishes nothing: the news has its own flag.
};

}  // namespace tutti
