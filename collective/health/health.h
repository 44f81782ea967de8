#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include <tutti/error.h>

#include "collective/call.h"

namespace tutti {

// A wait for another rank that has lasted a while.
struct Stall {
  uint64_t sequence = 0;   // 0 for a send or a receive.
  uint64_t progress = 0;   // Changes whenever the wait is a new one.
  int peer = -1;           // Who is awaited, if that is known.
  bool disputed = false;   // The peer's flag or header had another stamp.
  milliseconds timeout{};  // Zero: that of call `sequence`.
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

 protected:
  ~Probe() = default;
};

// One rank's state in one group: the calls it made, what it waits for, and why it failed.
class Health {
 public:
  // How many calls are remembered. Fewer than this may be queued.
  static constexpr uint64_t kRemembered = 1024;

  Health(uint64_t group, milliseconds timeout, bool crowded)
      : group_(group), timeout_(timeout), crowded_(crowded) {
    probes_.reserve(8);
  }

  uint64_t group() const { return group_; }
  bool crowded() const { return crowded_; }
  milliseconds timeout_or_default(milliseconds timeout) const {
    return timeout > 0ms ? std::min(timeout, kLongestTimeout) : timeout_;
  }

  // Gives `call` its sequence number and stamp, and records it. One thread at a time.
  void number(Call& call);
  uint64_t latest() const { return latest_.load(std::memory_order_acquire); }
  std::optional<Call> recall(uint64_t sequence) const;

  bool failed() const { return failed_.load(std::memory_order_acquire); }
  void check() const {
    if (failed()) throw Error(*error_);
  }
  // Also asks the probes. For the end of device work.
  void check_thoroughly();
  // The first failure is the one that stays.
  void fail(const Error& error);
  // Fails, and throws whichever failure came first.
  [[noreturn]] void raise(const Error& error);
  const Error& error() const { return *error_; }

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
  using Words = std::array<uint64_t, sizeof(Call) / sizeof(uint64_t)>;

  const uint64_t group_;
  const milliseconds timeout_;
  const bool crowded_;
  std::atomic<bool> failed_{false};  // Publishes error_, which then never changes.
  std::optional<Error> error_;

  uint64_t stamp_ = group_;
  std::atomic<uint64_t> latest_{0};  // Publishes the record of that call.
  std::array<std::array<std::atomic<uint64_t>, std::tuple_size_v<Words>>, kRemembered> records_{};

  std::mutex mutex_;
  std::vector<Watched> probes_;
  std::function<void()> alarm_;
};

}  // namespace tutti
