#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>

#include "collective/health/membership.h"
#include "collective/health/recorder.h"
#include "core/exit_hold.h"
#include "core/fork.h"
#include "transport/remote_transport.h"

namespace tutti {

// How long the monitors of a job of this size allow for a question and its answers.
milliseconds response_timeout_for(int job_size);

// A wait for another rank that has lasted a while.
struct Stall {
  uint64_t sequence = 0;           // 0 for a send or a receive.
  uint64_t progress = 0;           // Changes whenever the wait is a new one.
  int peer = -1;                   // Who is awaited, if that is known.
  bool mismatched = false;         // The peer's flag or header had another signature.
  milliseconds timeout{};          // Zero: that of call `sequence`.
  std::string connection_error{};  // Why its connection has ended, if it has.
  InFlight in_flight = InFlight::none;
  // For a thread's wait: goes up each time that the thread has looked in vain. A thread that gets
  // no turn is not waiting for anybody.
  uint64_t polls = 0;
  bool blocks = true;          // False for an open message that the program is not yet asking for.
  bool is_optional = false;    // Another rank's message would do as well.
  std::vector<int> missing{};  // Further ranks that are known to be awaited.

  // Filled in by Health, on the monitor's clock.
  Deadline since{};
  Deadline last_seen{};  // When the wait was last known to go on.
  Clock::duration age() const { return last_seen - since; }
};

// Something that waits for other ranks: a thread, a kernel or a stream. Its calls are quick, come
// from any thread, and make no CUDA call.
class WatchedWait {
 public:
  virtual std::optional<Stall> stall() { return std::nullopt; }
  // For a probe with several waits at once.
  virtual void add_stalls(std::vector<Stall>& stalls) {
    if (std::optional<Stall> one = stall()) stalls.push_back(std::move(*one));
  }
  // The group has failed. This comes before any probe lets go, since a stream that one releases may
  // pass its undefined data to other ranks through another.
  virtual void warn_peers() {}
  // The group has failed: let go. Repeated for as long as the probe is attached.
  virtual void unblock() {}
  // Why work that has finished may be wrong, although the group has not failed yet.
  virtual std::optional<Error> pending_error() { return std::nullopt; }
  // Whether it tells the recorder how long it waits. If not, its stalls are sampled.
  virtual bool records_wait_time() const { return false; }

 protected:
  ~WatchedWait() = default;
};

// One rank's state in one group: the calls it made, what it waits for, and why it failed.
class Health {
 public:
  Health(uint64_t group, std::shared_ptr<const Membership> members, milliseconds timeout,
         bool oversubscribed)
      : group_(group),
        members_(std::move(members)),
        timeout_(timeout),
        oversubscribed_(oversubscribed),
        recorder_(group, members_->size()) {
    waits_.reserve(8);
  }

  const ForkGuard& fork_guard() const { return fork_guard_; }
  const ExitHold& exit_hold() const { return exit_hold_; }
  // The program has called the communicator, or one of its Works.
  void enter() const {
    fork_guard_.throw_if_inherited();
    exit_hold_.lift();
  }
  uint64_t group() const { return group_; }
  const std::shared_ptr<const Membership>& members() const { return members_; }
  bool oversubscribed() const { return oversubscribed_; }
  milliseconds timeout_or_default(milliseconds timeout) const {
    return timeout > 0ms ? std::min(timeout, kMaxTimeout) : timeout_;
  }
  // How long after a deadline a wait ends by itself, should the monitor not have ended it.
  milliseconds grace() const { return 5s + 20 * response_timeout_for(members_->job_size()); }

  void number(Call& call) {
    call.timeout = timeout_or_default(call.timeout);
    recorder_.number(call);
  }
  Recorder& recorder() { return recorder_; }

  // The communicator will make no more calls, and is waiting for those that are open.
  void begin_closing() { closing_ = true; }
  bool is_closing() const { return closing_; }

  bool failed() const { return failed_.load(std::memory_order_acquire); }
  void check() const {
    if (failed()) throw_error();
  }
  // Also asks the probes. For the end of device work.
  void check_thoroughly();
  // The first failure is the one that stays. Returns whether this is it. An Error names ranks by
  // their numbers in this group.
  bool fail(const Error& error);
  bool fail(const Failure& failure);
  // Fails, and throws whichever failure came first.
  [[noreturn]] void raise(const Error& error);
  const Error& error() const { return *error_; }
  // How often the error has been thrown.
  uint64_t throw_count() const { return throw_count_; }
  // The other ranks have been told of the failure.
  void mark_announced() { unannounced_ = false; }

  void attach(WatchedWait* wait);
  void detach(WatchedWait* wait);

  // For the monitor. On a failed group it releases the probes again, and finds nothing.
  void find_stalls(Deadline now, std::vector<Stall>& stalls);
  // `wakeup` is called when there is news that should not wait for the monitor's next look.
  void set_monitor_wakeup(std::function<void()> wakeup);
  void wake_monitor();

 private:
  struct StallTimes {
    Deadline since;
    Deadline last_seen;
    uint64_t polls;
  };
  // By sequence and progress.
  using StallTimesByKey = std::map<std::pair<uint64_t, uint64_t>, StallTimes>;
  struct AttachedWait {
    WatchedWait* wait;
    StallTimesByKey stall_times;
  };

  bool fail_with(const Error& error);
  [[noreturn]] void throw_error() const;

  const uint64_t group_;
  const std::shared_ptr<const Membership> members_;
  const milliseconds timeout_;
  const bool oversubscribed_;
  std::atomic<bool> failed_{false};  // Publishes error_, which then never changes.
  std::optional<Error> error_;
  std::atomic<bool> unannounced_{false};  // These three publish nothing.
  std::atomic<bool> closing_{false};
  mutable std::atomic<uint64_t> throw_count_{0};
  ForkGuard fork_guard_;
  ExitHold exit_hold_;
  Recorder recorder_;

  std::mutex mutex_;
  std::vector<AttachedWait> waits_;
  std::optional<Deadline> last_sample_;
  std::function<void()> monitor_wakeup_;
};

// Keeps a WatchedWait attached. It must be the last member of its owner.
class WaitRegistration {
 public:
  WaitRegistration(Health& health, WatchedWait& wait) : health_(health), wait_(wait) {
    health.attach(&wait);
  }
  WaitRegistration(const WaitRegistration&) = delete;
  WaitRegistration& operator=(const WaitRegistration&) = delete;
  ~WaitRegistration() { health_.detach(&wait_); }

 private:
  Health& health_;
  WatchedWait& wait_;
};

}  // namespace tutti
