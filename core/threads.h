#pragma once

// The library's threads, which leave signals to the program.

#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <functional>
#include <thread>

namespace tutti {

// glibc has gettid() only from 2.30 on.
inline pid_t thread_id() { return static_cast<pid_t>(syscall(SYS_gettid)); }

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

// Puts the process's signal handlers back at the end of the scope, for a library that installs its
// own as it loads.
class KeptSignalHandlers {
 public:
  KeptSignalHandlers();
  KeptSignalHandlers(const KeptSignalHandlers&) = delete;
  KeptSignalHandlers& operator=(const KeptSignalHandlers&) = delete;
  ~KeptSignalHandlers();

 private:
  std::array<struct sigaction, SIGSYS + 1> actions_{};
};

// With signals blocked. `name`, a literal of at most 15 characters, shows in top, gdb and Nsight.
// Throws a `system` error that names the limits.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace tutti
