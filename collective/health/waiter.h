#pragma once

#include <utility>

#include "collective/health/health.h"
#include "core/backoff.h"

namespace tutti {

// How long after a deadline a wait ends by itself, should the monitor not have ended it.
inline constexpr milliseconds kGrace = 5s;

// A thread's wait for other ranks. Once it sleeps, the monitor sees it, and ends it by failing the
// group.
class Waiter final : private Probe {
 public:
  Waiter(Health& health, const Call& call)
      : health_(health), call_(call), backoff_(health.crowded()) {}
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;
  ~Waiter() { progressed(); }

  // Returns how long the caller may sleep before it looks again. Throws if the group has failed.
  microseconds pause(int peer) {
    peer_.store(peer, std::memory_order_relaxed);
    const microseconds sleep = backoff_.next();
    if (sleep > 0us) stalled(peer);
    return sleep;
  }

  void progressed() {
    if (const auto time = backoff_.waited(attached_); time > 0us && !has_given_up())
      health_.recorder().count_wait(peer_.load(std::memory_order_relaxed), time);
    backoff_.reset();
    if (std::exchange(attached_, false)) health_.detach(this);
  }

  // `peer` sent another stamp. Waits for the monitor to find out who called what.
  [[noreturn]] void dispute(int peer);
  // The connection to `peer` broke. It may only have given up, so the monitor gets to speak first.
  [[noreturn]] void lose(int peer, const Error& cause);

 private:
  std::optional<Stall> stall() override;
  bool times_itself() const override { return true; }
  bool has_given_up() const { return disputed_ || broken_; }
  void stalled(int peer);
  [[noreturn]] void await_verdict(int peer, const Error& otherwise);

  Health& health_;
  const Call& call_;
  Backoff backoff_;
  bool attached_ = false;
  bool overdue_ = false;
  Deadline deadline_{};
  std::atomic<int> peer_{-1};
  std::atomic<bool> disputed_{false};
  std::atomic<bool> broken_{false};
};

}  // namespace tutti
