#pragma once

// The interface between a communicator and the monitor. The communicator records its calls and
// registers its waits here; the monitor samples the waits, and sets the error.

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

// How long a monitor waits for other monitors to answer. Most of the protocol's timeouts are
// multiples of it.
milliseconds response_timeout_for(int job_size);

// A snapshot of one unfinished wait for another rank. Ranks have the group's numbers.
struct Stall {
  uint64_t sequence = 0;           // The collective's number, or 0 for a send or a receive.
  uint64_t progress = 0;           // Any change of this value restarts the stall's age.
  int peer = -1;                   // The awaited rank, or -1 if unknown.
  bool mismatched = false;         // The peer's flag or header had another signature.
  milliseconds timeout{};          // Zero: the timeout of call `sequence`.
  std::string connection_error{};  // Empty while the connection to the peer is up.
  InFlight in_flight = InFlight::none;
  // How often a waiting thread has polled in vain; 0 for a kernel or a stream. The stall ages only
  // while the count rises, since a thread that is not scheduled is not being held up by a peer.
  uint64_t polls = 0;
  bool blocks = true;          // False for an open message that the program is not yet waiting for.
  bool is_optional = false;    // A receive from any source: another rank's message would do.
  std::vector<int> missing{};  // Further ranks that are known to be awaited.

  // Filled in by Health, on the monitor's clock.
  Deadline since{};      // When the monitor first saw the wait.
  Deadline last_seen{};  // When the wait was last known to continue.
  bool is_message() const { return sequence == 0; }
  Clock::duration age() const { return last_seen - since; }
};

// Something that waits for other ranks: a thread, a kernel or a stream. Its methods run on any
// thread, under the lock of its Health, so they must be quick and make no CUDA call.
class WatchedWait {
 public:
  virtual std::optional<Stall> stall() { return std::nullopt; }
  // Override this instead of `stall` to report several waits at once.
  virtual void add_stalls(std::vector<Stall>& stalls) {
    if (std::optional<Stall> one = stall()) stalls.push_back(std::move(*one));
  }
  // The group is failing. Called on every wait before any is unblocked or `failed` is true, since a
  // released stream may pass undefined data to other ranks through another wait's route.
  virtual void warn_peers() {}
  // The group has failed: stop waiting. Called repeatedly for as long as the wait is attached.
  virtual void unblock() {}
  // Why work that has finished may be wrong, although the group has not failed yet.
  virtual std::optional<Error> pending_error() { return std::nullopt; }
  // A failure that needs no diagnosis, and that no thread of this rank has seen yet.
  virtual std::optional<Error> found_error() { return std::nullopt; }
  // Whether it adds its own waiting time to the Recorder. If not, Health estimates that time from
  // the monitor's samples.
  virtual bool records_wait_time() const { return false; }

 protected:
  ~WatchedWait() = default;
};

// One rank's state in one group: the calls it made, what it waits for, and why it failed. A failure
// is permanent.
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
  // Called on entry to each method of the communicator or of its Works.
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
  // How long past its deadline a wait goes on before it fails by itself. This is a fallback for a
  // monitor that gives no diagnosis.
  milliseconds grace() const;
  // How long a rank's monitor may take to tell the other ranks of a failure.
  milliseconds time_to_announce() const;

  // Gives `call` its timeout, sequence number and signature, and records it.
  void number(Call& call) {
    call.timeout = timeout_or_default(call.timeout);
    recorder_.number(call);
  }
  Recorder& recorder() { return recorder_; }
  const Recorder& recorder() const { return recorder_; }
  // For other ranks, in all, with the waits that have not ended. Waits that overlap count twice.
  Clock::duration time_waited() const { return recorder_.time_waited() + unrecorded_wait_.load(); }

  // The communicator will make no more calls, and is waiting for those that are open.
  void begin_closing() { closing_ = true; }
  bool is_closing() const { return closing_; }

  bool failed() const { return failed_.load(std::memory_order_acquire); }
  void check() const {
    if (failed()) throw_error();
  }
  // Like `check`, but also throws a wait's `pending_error`. For the end of device work.
  void check_thoroughly() {
    settle();
    check();
  }
  // If a wait has a `pending_error` or a `found_error`, returns once the group has failed.
  void settle();
  // Fails the group and unblocks its waits. Only the first failure is kept; returns whether this
  // was the first. An Error has the group's rank numbers, and a Failure the job's.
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

  // For the monitor: replaces `stalls` with the current ones, and tracks their age. On a failed
  // group it unblocks the waits again, and finds none.
  void find_stalls(Deadline now, std::vector<Stall>& stalls);
  // `wakeup` makes the monitor run before its next tick, for a failure or a broken connection.
  void set_monitor_wakeup(std::function<void()> wakeup);
  void wake_monitor();

 private:
  friend class UnblockHold;

  struct StallTimes {
    Deadline since;
    Deadline last_seen;
    uint64_t polls;
  };
  // The key is a stall's sequence and progress.
  using StallTimesByKey = std::map<std::pair<uint64_t, uint64_t>, StallTimes>;
  struct AttachedWait {
    WatchedWait* wait;
    StallTimesByKey stall_times;
  };

  bool fail_with(const Error& error);
  void unblock_waits();
  std::optional<Error> ask_waits(std::optional<Error> (WatchedWait::*question)());
  [[noreturn]] void throw_error() const;

  const uint64_t group_;
  const std::shared_ptr<const Membership> members_;
  const milliseconds timeout_;
  const bool oversubscribed_;
  std::atomic<bool> failed_{false};  // Publishes error_, which then never changes.
  std::optional<Error> error_;
  std::atomic<bool> unannounced_{false};  // These four publish nothing.
  std::atomic<Clock::duration> unrecorded_wait_{};
  std::atomic<bool> closing_{false};
  mutable std::atomic<uint64_t> throw_count_{0};
  ForkGuard fork_guard_;
  ExitHold exit_hold_;
  Recorder recorder_;

  std::mutex mutex_;  // Guards the members below, and the write of error_.
  std::vector<AttachedWait> waits_;
  int unblock_holds_ = 0;
  std::optional<Deadline> last_sample_;
  std::function<void()> monitor_wakeup_;
};

// Held while the host sends other ranks a chunk that a stream has filled. A stream that a failure
// has released fills chunks with undefined data, and overwrites those that are in use. So this
// throws if the chunk may be undefined, and puts off all unblocking until the send has ended.
class UnblockHold {
 public:
  explicit UnblockHold(Health& health);
  UnblockHold(const UnblockHold&) = delete;
  UnblockHold& operator=(const UnblockHold&) = delete;
  ~UnblockHold();

 private:
  Health& health_;
};

// Keeps a WatchedWait attached. It must be its owner's last member, so that the monitor never sees
// a partly built or partly destroyed owner.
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
