#include "core/threads.h"

#include <sys/resource.h>

#include "core/error.h"

namespace tutti {

BlockedSignals::BlockedSignals() {
  sigset_t all;
  sigfillset(&all);
  for (const int crash : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS}) sigdelset(&all, crash);
  pthread_sigmask(SIG_BLOCK, &all, &previous_);
}

BlockedSignals::~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

QuietWrites::QuietWrites() { sigpending(&pending_before_); }

QuietWrites::~QuietWrites() {
  const int error = errno;
  for (const int signal : {SIGPIPE, SIGXFSZ}) {
    sigset_t one;
    sigemptyset(&one);
    sigaddset(&one, signal);
    const timespec at_once{};
    if (sigismember(&pending_before_, signal) == 0) sigtimedwait(&one, nullptr, &at_once);
  }
  errno = error;
}

KeptSignalHandlers::KeptSignalHandlers() {
  for (int signal = 1; signal < std::ssize(actions_); ++signal)
    sigaction(signal, nullptr, &actions_[signal]);
}

KeptSignalHandlers::~KeptSignalHandlers() {
  for (int signal = 1; signal < std::ssize(actions_); ++signal) {
    struct sigaction now {};
    sigaction(signal, nullptr, &now);
    if (now.sa_handler != actions_[signal].sa_handler)
      sigaction(signal, &actions_[signal], nullptr);
  }
}

std::thread start_thread(const char* name, std::function<void()> body) try {
  const BlockedSignals blocked;
  return std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    body();
  });
} catch (const std::system_error& error) {
  fail(ErrorCode::system,
       "cannot start a thread: {} (the limits are ulimit -u, which is {}, ulimit -v, which is {}, "
       "and the container's pids.max)",
       error.what(), describe_limit(RLIMIT_NPROC), describe_limit(RLIMIT_AS, 1024));
}

}  // namespace tutti
