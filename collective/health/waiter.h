#pragma once

// The backoff and failure checks of a host thread that polls for another rank.

#include "collective/health/health.h"
#include "core/backoff.h"

namespace tutti {

// Call `pause` after each poll that finds nothing, and `progressed` after each that does. The
// Waiter attaches to Health only once the backoff reaches sleeping, so a short wait takes no lock.
// The monitor ends a wait by failing the group, which makes `pause` throw.
class Waiter final : private WatchedWait {
 public:
  // Lists the ranks that the current step still waits for. Called on the monitor's thread.
  class Roll {
   public:
    virtual std::vector<int> missing() const = 0;

   protected:
    ~Roll() = default;
  };

  Waiter(Health& health, const Call& call, const Roll* roll = nullptr)
      : health_(health), call_(call), roll_(roll), backoff_(health.oversubscribed()) {}
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;
  ~Waiter() { progressed(); }

  // Returns how long the caller may sleep before its next poll. Throws if the group has failed.
  // `in_flight()` tells whether data may still arrive if the peer has exited.
  template <class AskInFlight>
  microseconds pause(int peer, AskInFlight in_flight) {
    peer_.store(peer, std::memory_order_relaxed);
    const microseconds sleep = backoff_.next();
    if (sleep == 0us) return sleep;
    in_flight_ = in_flight();
    stalled(peer);
    return sleep;
  }
  microseconds pause(int peer) {
    return pause(peer, [] { return InFlight::none; });
  }

  void progressed() {
    if (const auto time = backoff_.waited(attached_); time > 0us && !has_given_up())
      health_.recorder().count_wait(peer_.load(std::memory_order_relaxed), time);
    backoff_.reset();
    if (std::exchange(attached_, false)) health_.detach(this);
  }

  // `peer` sent another signature. Waits for the monitor to find out who called what, and throws.
  [[noreturn]] void report_mismatch(int peer);
  // The connection to `peer` broke. The peer may have quit over another rank's fault, so this waits
  // for the monitor's diagnosis before it throws.
  [[noreturn]] void lose(int peer, const Error& cause);

 private:
  std::optional<Stall> stall() override;
  bool records_wait_time() const override { return true; }
  bool has_given_up() const { return mismatched_ || connection_error_ != nullptr; }
  void stalled(int peer);
  [[noreturn]] void await_diagnosis(int peer, const Error& fallback);

  Health& health_;
  const Call& call_;
  const Roll* roll_;
  Backoff backoff_;
  bool attached_ = false;
  RunningClock clock_;
  std::optional<Error> cause_;
  std::atomic<int> peer_{-1};
  std::atomic<InFlight> in_flight_{InFlight::none};
  std::atomic<uint64_t> polls_{0};
  std::atomic<bool> mismatched_{false};
  std::atomic<const Error*> connection_error_{nullptr};  // Publishes `cause_`.
};

}  // namespace tutti
