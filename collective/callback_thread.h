#pragma once

#include <list>
#include <memory>

#include <tutti/work.h>

#include "collective/health/health.h"
#include "core/on_demand_thread.h"

namespace tutti {

// Runs the callbacks of one communicator, on a thread that ends when there are none.
class CallbackThread : public std::enable_shared_from_this<CallbackThread> {
 public:
  using Callback = std::function<void(const Error*)>;

  explicit CallbackThread(std::shared_ptr<const Health> health) : health_(std::move(health)) {}

  // Calls back, and returns true, if the work is done.
  static bool try_call(const Work& work, const Callback& callback);
  // Calls back later, on this thread.
  void add(Work work, Callback callback);
  // Waits for the callbacks added so far, unless called from a callback.
  void drain();
  // Empty while there are no callbacks.
  std::thread::id id() const { return id_.load(std::memory_order_relaxed); }

 private:
  using Entries = std::list<std::pair<Work, Callback>>;
  void run();

  std::shared_ptr<const Health> health_;
  std::mutex mutex_;
  Entries added_;
  OnDemandThread thread_;
  std::atomic<std::thread::id> id_{};  // Publishes nothing.
};

}  // namespace tutti
