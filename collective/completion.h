#pragma once

#include <list>
#include <memory>
#include <thread>

#include <tutti/work.h>

#include "collective/health/health.h"
#include "core/backoff.h"
#include "core/on_demand_thread.h"

namespace tutti {

// Runs the callbacks of one communicator, on a thread that ends when there are none.
class CallbackThread : public std::enable_shared_from_this<CallbackThread> {
 public:
  using Callback = std::function<void(const Error*)>;

  explicit CallbackThread(std::shared_ptr<const Health> health) : health_(std::move(health)) {}

  void add(Work work, Callback callback);
  // Waits for the callbacks so far, unless it is one of them that asks.
  void drain();

 private:
  using Entries = std::list<std::pair<Work, Callback>>;
  void run();

  std::shared_ptr<const Health> health_;
  std::mutex mutex_;

  Entries added_;
  OnDemandThread thread_;
};

// What a Work waits on: something that finishes numbered tickets.
class Completion : public std::enable_shared_from_this<Completion> {
 public:
  Completion(std::shared_ptr<Health> health, std::shared_ptr<CallbackThread> callback_thread)
      : health_(std::move(health)), callback_thread_(std::move(callback_thread)) {}
  virtual ~Completion() = default;

  Work work(uint64_t completion_id) { return {shared_from_this(), completion_id}; }
  // Returns when the call has let go of its buffers, whether or not it failed.
  void await(uint64_t completion_id);

  virtual bool reached(uint64_t completion_id) = 0;
  virtual void give_way(uint64_t /*completion_id*/, StreamView /*stream*/) {}
  // The sender, for a receive that is done.
  virtual int source() const { return any_source; }

 protected:
  friend class Work;
  // Sleeps for at most `time`.
  virtual void sleep_on(uint64_t completion_id, microseconds time) = 0;
  Health& health() const { return *health_; }

 private:
  std::shared_ptr<Health> health_;
  std::shared_ptr<CallbackThread> callback_thread_;
};

}  // namespace tutti
