#pragma once

#include <utility>

namespace tutti {

// Runs while this thread waits for other ranks, so that a language binding can serve signals.
//
// It runs before sleeps only, so a quick call never pays for it. It may hold up the thread, and it
// may call `abort()`, but must not begin another call on the communicator. It may throw only from
// a connect or from `Work::wait`, which leave no buffer in use behind.
class WaitHook {
 public:
  WaitHook(const WaitHook&) = delete;
  WaitHook& operator=(const WaitHook&) = delete;

  static bool is_set() { return current_ != nullptr; }
  // Call with no lock held that `abort()` or the monitor needs.
  static void run() {
    if (current_ != nullptr) current_->on_wait();
  }
  template <class Lock>
  static void run_unlocked(Lock& lock) {
    if (!is_set()) return;
    lock.unlock();
    run();
    lock.lock();
  }

 protected:
  WaitHook() : previous_(std::exchange(current_, this)) {}
  ~WaitHook() { current_ = previous_; }

 private:
  virtual void on_wait() = 0;

  static inline thread_local WaitHook* current_ = nullptr;
  WaitHook* previous_;
};

}  // namespace tutti
