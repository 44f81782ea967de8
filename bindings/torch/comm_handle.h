#pragma once

#include <array>
#include <atomic>

#include "errors.h"
#include "host_queue.h"
#include "job.h"

namespace tutti::pytorch {

// Calls of different kinds need not come in the same order on all ranks, as with gloo beside NCCL.
// So each kind has a communicator, unless the job has no GPU.
enum class Order { host, device, device_messages };

// The communicators of one process group, and its unfinished calls. Ctrl-C ends its waits, and
// every failure becomes an exception.
class CommHandle : public std::enable_shared_from_this<CommHandle> {
 public:
  // Gets a tutti::Error or PyTorch's own, or null. It does not run once Python is shutting down.
  using Callback = std::function<void(const std::exception_ptr&)>;

  // Other ranks may depend on any call but a receive on the host.
  enum class Kind { host_collective, device_collective, message, host_receive };

  // Blocks until all of `job_ranks`, which are members of `parent`, have called it.
  static std::shared_ptr<CommHandle> open(std::shared_ptr<Job> job, const Members& parent,
                                          const std::vector<int>& job_ranks, Names names,
                                          milliseconds timeout);
  // The open groups of this process, oldest first. With `job`, only its own.
  static std::vector<std::shared_ptr<CommHandle>> all(const Job* job = nullptr);
  // Call from Python's atexit.
  static void close_all();

  // Both throw once the group is closed.
  std::shared_ptr<Job> job() const;
  std::shared_ptr<Communicator> comm(Order order) const;
  const std::vector<int>& job_ranks() const { return job_ranks_; }
  Names names() const;
  std::vector<int> global_ranks() const;  // Of the members.
  void rename(const std::string& name);
  void renumber(std::vector<int> global_ranks);
  Counters counters() const;
  bool has_device_order() const { return comms().size() > 1; }
  // Throws if any of the communicators has failed.
  void check() const;
  std::optional<Error> find_failure() const;
  // `hook` runs once, when the program first learns of a failure or aborts.
  void set_failure_hook(std::function<void()> hook) { failure_hook_ = std::move(hook); }

  // The exception that Python gets for `failure`.
  std::exception_ptr translate(const std::exception_ptr& failure);
  [[noreturn]] void report(const Error& error);
  // Reports the failure of a call whose future is already complete. Unless another call reports it
  // first, the error is raised asynchronously in Python's main thread, to stop the program from
  // training on or saving the call's undefined output.
  void report_async(const std::exception_ptr& failure);
  // Starts a thread that polls for failures and passes them to `report_async`. A call captured in
  // a graph needs this, because its replays have no Work that could report an error.
  void watch_replays();

  // As in interpreter.h. Ctrl-C aborts the group.
  bool poll(const std::function<bool()>& is_done, milliseconds timeout = {});
  void run_interruptibly(const std::function<void()>& call);

  HostQueue& queue() const { return *queue_; }
  // Runs a blocking `call`, and then `callback`, after the host calls before it.
  void submit(std::function<void()> call, Callback callback);
  // Like Work::then.
  void on_completion(const Work& work, Kind kind, Callback callback);
  // Returns false after `timeout`. In a callback, which would wait for itself, returns at once.
  bool wait_for_queue(milliseconds timeout = {});
  void wait_for_collectives();
  // Whether a call is open that another rank may depend on.
  bool is_busy() const { return count_open(Kind::message) > 0; }
  bool is_closing() const { return is_closing_; }
  static bool is_in_callback();

  void abort();
  // Waits for the calls that other ranks may depend on, and cancels open receives on the host.
  // If `after_error`, it waits only briefly and then aborts.
  void close(bool after_error = false);

 private:
  using Comms = std::vector<std::shared_ptr<Communicator>>;  // By Order.

  Comms comms() const;
  // The open calls of all kinds up to `last`.
  int count_open(Kind last) const;
  void note_failure();
  void finish_closing();

  std::vector<int> job_ranks_;
  std::vector<std::chrono::nanoseconds> waited_to_open_;
  int pid_ = 0;  // A forked child must not close its parent's communicators.
  std::shared_ptr<HostQueue> queue_ = std::make_shared<HostQueue>();
  std::function<void()> failure_hook_;

  mutable std::mutex mutex_;  // Guards the next three.
  std::shared_ptr<Job> job_;
  Comms comms_;
  Names names_;

  // By Kind, the calls whose callbacks have not finished. Zero publishes what the callbacks did.
  std::array<std::atomic<int>, 4> open_calls_{};
  // These publish nothing.
  std::atomic<bool> reported_{false};  // Python knows of the failure, so report_async is silent.
  std::atomic<bool> watches_replays_{false};
  std::atomic<bool> is_closing_{false};
  std::atomic<bool> closes_at_exit_{false};
};

}  // namespace tutti::pytorch
