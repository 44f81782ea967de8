#pragma once

#include <memory>

#include <tutti/work.h>

#include "collective/callback_thread.h"
#include "core/backoff.h"

namespace tutti {

// What a Work waits on: a queue that finishes calls in the order of their completion IDs.
class Completion : public std::enable_shared_from_this<Completion> {
 public:
  Completion(std::shared_ptr<Health> health, std::shared_ptr<CallbackThread> callback_thread)
      : health_(std::move(health)), callback_thread_(std::move(callback_thread)) {}
  virtual ~Completion() = default;

  Work work(uint64_t completion_id) { return {shared_from_this(), completion_id}; }
  // Returns when the call no longer uses its buffers, whether or not it failed.
  void await(uint64_t completion_id);

  virtual bool reached(uint64_t completion_id) = 0;
  virtual void block_stream(uint64_t /*completion_id*/, StreamView /*stream*/) {}
  virtual void block_thread(uint64_t /*completion_id*/) {}
  // The sender, for a receive that is done.
  virtual int source(uint64_t /*completion_id*/) const { return any_source; }
  virtual void set_timeout(milliseconds /*timeout*/) {}
  // Whether a call that is done ended without its data, though the communicator works.
  virtual bool was_cancelled() const { return false; }

 protected:
  friend class Work;
  // Sleeps for at most `time`.
  virtual void sleep_on(uint64_t completion_id, microseconds time) = 0;
  Health& health() const { return *health_; }
  // For a call that is done: throws if it has failed.
  void check() const;

 private:
  std::shared_ptr<Health> health_;
  std::shared_ptr<CallbackThread> callback_thread_;
};

}  // namespace tutti
