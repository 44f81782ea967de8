#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "collective/callback_thread.h"
#include "core/wait_hook.h"

namespace tutti {

// Orders the calls of one communicator, and knows whether a thread of the program is in one.
class CallGate {
 public:
  explicit CallGate(const CallbackThread& callback_thread) : callback_thread_(callback_thread) {}
  // A thread that has left its call may still be unlocking.
  ~CallGate() { const std::lock_guard lock(mutex_); }

  // Marks a call that does not hold the lock, such as a message or `shrink`.
  class Unordered {
   public:
    explicit Unordered(CallGate& gate)
        : count_(gate.unordered_),
          amount_(gate.callback_thread_.id() == std::this_thread::get_id() ? 0 : 1) {
      count_ += amount_;
    }
    Unordered(const Unordered&) = delete;
    Unordered& operator=(const Unordered&) = delete;
    ~Unordered() { count_ -= amount_; }

   private:
    std::atomic<int>& count_;
    int amount_;
  };

  // The order in which threads take this is the order of their calls.
  class Lock {
   public:
    explicit Lock(CallGate& gate) : gate_(gate) {
      gate.mutex_.try_lock() ? gate.note_holder() : gate.wait_for_lock();
    }
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock() {
      gate_.holder_.store({}, std::memory_order_release);
      gate_.mutex_.unlock();
    }

   private:
    CallGate& gate_;
  };

  // A callback's call does not count, since a close waits for the callbacks.
  bool is_in_use() const {
    if (unordered_ > 0) return true;  // First: a waiter becomes the holder before it leaves this.
    const std::thread::id holder = holder_.load(std::memory_order_acquire);
    return holder == std::this_thread::get_id() ||
           (holder != std::thread::id() && holder != callback_thread_.id());
  }

 private:
  void note_holder() { holder_.store(std::this_thread::get_id(), std::memory_order_relaxed); }

  // Another thread may hold the lock for as long as it waits for other ranks.
  [[gnu::cold]] void wait_for_lock() {
    const Unordered waiting(*this);
    if (!WaitHook::is_set()) mutex_.lock();
    for (; WaitHook::is_set() && !mutex_.try_lock(); std::this_thread::sleep_for(50us))
      WaitHook::run();
    note_holder();
  }

  const CallbackThread& callback_thread_;
  std::mutex mutex_;
  // When either is cleared, it publishes the call's use of the communicator.
  std::atomic<std::thread::id> holder_{};
  std::atomic<int> unordered_{0};
};

}  // namespace tutti
