#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include <tutti/error.h>

#include "collective/health/recorder.h"
#include "core/exit_hold.h"
#include "core/fork.h"

namespace tutti {

// A wait for another rank that has lasted a while.
struct Stall {
  uint64_t sequence = 0;   // 0 for a send or a receive.
  uint64_t progress = 0;   // Changes whenever the wait is a new one.
  int peer = -1;           // Who is awaited, if that is known.
  bool disputed = false;   // The peer's flag or header had another stamp.
  milliseconds timeout{};  // Zero: that of call `sequence`.
  bool broken = false;     // Its connection has ended, so nothing more will come.
  milliseconds age{};      // Filled in by Health.
};

// Something that waits for other ranks: a thread, a kernel or a stream. Its calls are quick, come
// from any thread, and make no CUDA call.
class Probe {
 public:
  virtual std::optional<Stall> stall() = 0;
  // The group has failed: let go. Repeated for as long as the probe is attached.
  virtual void release() {}
  // Why work that has finished may be wrong, although the group has not failed yet.
  virtual std::optional<Error> doubt() { return std::nullopt; }
  // Whether it tells the recorder how long it waits. If not, its stalls are sampled.
  virtual bool times_itself() const { return false; }

 protected:
  ~Probe() = default;
};

// One rank's state in one group: the calls it made, what it waits for, and why it failed.
class Health {
 public:
  Health(uint64_t group, int ranks, milliseconds timeout, bool crowded)
      : group_(group), timeout_(timeout), crowded_(crowded), recorder_(group, ranks) {
    probes_.reserve(8);
  }

  const Birth& birth() const { return birth_; }
  const ExitHold& exit_hold() const { return exit_hold_; }
  // The program has called the communicator, or one of its Works.
  void enter() const {
    birth_.refuse_a_child();
    exit_hold_.lift();
  }
  uint64_t group() const { return group_; }
  bool crowded() const { return crowded_; }
  milliseconds timeout_or_default(milliseconds timeout) const {
    return timeout > 0ms ? std::min(timeout, kLongestTimeout) : timeout_;
  }

  void number(Call& call) {
    call.timeout = timeout_or_default(call.timeout);
    recorder_.number(call);
  }
  Recorder& recorder() { return recorder_; }

  // The communicator is being destroyed, and will make no more calls.
  void begin_closing() { closing_ = true; }
  bool is_closing() const { return closing_; }

  bool failed() const { return failed_.load(std::memory_order_acquire); }
  void check() const {
    if (failed()) throw_error();
  }
  // Also asks the probes. For the end of device work.
  void check_thoroughly();
  // The first failure is the one that stays. Returns whether this is it.
  bool fail(const Error& error);
  // Fails, and throws whichever failure came first.
  [[noreturn]] void raise(const Error& error);
  const Error& error() const { return *error_; }
  // The other ranks have been told of the failure.
  void mark_announced() { unannounced_ = false; }

  void attach(Probe* probe);
  void detach(Probe* probe);
  // For the monitor. On a failed group it releases the probes again, and finds nothing.
  std::vector<Stall> stalls();
  // `alarm` is called when there is news that should not wait for the monitor's next look.
  void set_alarm(std::function<void()> alarm);
  void raise_alarm();

 private:
  struct Watched {
    Probe* probe;
    std::optional<Stall> last;
    Deadline since;
  };
  [[noreturn]] void throw_error() const;

  const uint64_t group_;
  const milliseconds timeout_;
  const bool crowded_;
  std::atomic<bool> failed_{false};  // Publishes error_, which then never changes.
  std::optional<Error> error_;

  std::atomic<bool> unannounced_{false};  // These two publish nothing.
  std::atomic<bool> closing_{false};
  Birth birth_;
  ExitHold exit_hold_;
  Recorder recorder_;

  std::mutex mutex_;
  std::vector<Watched> probes_;
  Deadline sampled_ = Clock::now();
  std::function<void()> alarm_;
};

// Keeps a Probe attached. It must be the last member of its owner.
class Attachment {
 public:
  Attachment(Health& health, Probe& probe) : health_(health), probe_(probe) {
    health.attach(&probe);
  }
  Attachment(const Attachment&) = delete;
  Attachment& operator=(const Attachment&) = delete;
  ~Attachment() { health_.detach(&probe_); }

 private:
  Health& health_;
  Probe& probe_;
};

}  // namespace tutti
