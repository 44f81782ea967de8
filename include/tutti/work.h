#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include <tutti/error.h>
#include <tutti/export.h>
#include <tutti/options.h>

namespace tutti {

class Completion;

/// As the peer of a receive into host memory: whoever sends first.
inline constexpr int any_source = -1;

/// A call that may still be running. Dropping it cancels nothing, and it may outlive its
/// communicator. Any thread may use it.
class TUTTI_API Work {
 public:
  /// Already done.
  Work() noexcept = default;

  /// Blocks this thread until the call is done. Throws if the communicator has failed.
  void wait() const;
  /// Whether the call is done. Once it is, throws if the communicator has failed.
  bool test() const;
  /// Runs `callback` once the call is done, with the error if there is one, or else null. That is
  /// at once, or later on a thread that serves all callbacks of the communicator.
  void then(std::function<void(const Error*)> callback) const;
  /// When processes share a GPU, call this before `cudaStreamWaitEvent` on an event recorded after
  /// the call. An event wait holds the GPU for the process's whole time slice (about 2 ms) and
  /// starves the other ranks; this makes `stream` wait without holding it. It acts on the
  /// `shared-gpu` route alone, so it does not replace the event wait.
  void block_stream(StreamView stream) const;
  /// Another name for `block_stream`.
  void give_way(StreamView stream) const;
  /// For the same purpose, where you do not know the streams that will wait: blocks this thread
  /// until the call is done, but for at most 50 ms. It too acts on the `shared-gpu` route alone.
  void block_thread() const;
  /// Waits, and returns who sent to a `recv` into host memory. Otherwise `any_source`.
  int source() const;
  /// For a call with `defer_timeout`: gives it `timeout` from now, in place of any earlier one.
  /// With `milliseconds::max()` it has no deadline, but fails if its peer leaves. Other calls
  /// ignore it.
  void set_timeout(std::chrono::milliseconds timeout) const;

 private:
  friend class Completion;
  Work(std::shared_ptr<Completion> completion, std::uint64_t completion_id) noexcept
      : completion_(std::move(completion)), completion_id_(completion_id) {}

  std::shared_ptr<Completion> completion_;
  std::uint64_t completion_id_ = 0;
};

}  // namespace tutti
