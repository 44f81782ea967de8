#pragma once

// The library's threads, which leave signals to the program.

#include <csignal>
#include <functional>
#include <thread>

namespace tutti {

// Blocks all signals but those of a crash, in this thread and in the threads that it starts.
class BlockedSignals {
 public:
  BlockedSignals();
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;
  ~BlockedSignals();

 private:
  sigset_t previous_{};
};

// Within this scope, a write to a closed pipe or past `ulimit -f` only fails. Its signal, which
// would end the process, is discarded.
class QuietWrites {
 public:
  QuietWrites();
  ~QuietWrites();

 private:
  BlockedSignals blocked_;
  sigset_t pending_before_{};
};

// With signals blocked. Throws a `system` error that names the limits.
std::thread start_thread(std::function<void()> body);

}  // namespace tutti
