#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "core/clock.h"
#include "core/threads.h"
#include "core/thresholds.h"

namespace tutti {

// A background thread that starts when there is work and ends when idle, so an unused communicator
// has none. Every method needs the lock that guards the owner's work queue.
class OnDemandThread {
 public:
  // Call after queueing work. Starts `body` unless the thread is running. `body` must return once
  // `wait_for_work` is false, and touch nothing of the owner's after it has released the lock.
  template <class Body>
  void wake(const char* name, Body body) {
    if (id_ == std::thread::id()) {
      if (thread_.joinable()) thread_.join();
      thread_ = start_thread(name, std::move(body));
      id_ = thread_.get_id();
    }
    changed_.notify_all();
  }

  // Called by `body`. Returns false if the thread must end.
  template <class HasWork>
  bool wait_for_work(std::unique_lock<std::mutex>& lock, HasWork has_work) {
    changed_.wait_for(lock, thresholds.max_idle, [&] { return stopping_ || has_work(); });
    if (has_work()) return true;
    id_ = {};
    // The program may exit without destroying the owner, and then nobody would join the thread.
    if (joiners_ == 0) thread_.detach();
    changed_.notify_all();
    return false;
  }

  // Waits until the thread has run out of work and ended. Called from the thread itself, it only
  // makes the thread end without idling.
  void stop(std::unique_lock<std::mutex>& lock) {
    stopping_ = true;
    if (id_ == std::this_thread::get_id()) return;
    changed_.notify_all();
    ++joiners_;
    while (!changed_.wait_for(lock, kHookPeriod, [&] { return id_ == std::thread::id(); }))
      WaitHook::run_unlocked(lock);
    --joiners_;
    if (thread_.joinable()) thread_.join();
  }

  bool is_stopping() const { return stopping_; }

 private:
  static constexpr auto kHookPeriod = 20ms;

  std::condition_variable changed_;
  std::thread thread_;
  std::thread::id id_;  // Empty while no thread runs.
  int joiners_ = 0;
  bool stopping_ = false;
};

}  // namespace tutti
