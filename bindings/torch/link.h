#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>

#include <tutti/tutti.h>

namespace tutti::pytorch {

[[noreturn]] void throw_backend_error(const std::string& message);

// Runs Python's signal handlers, if this is the main thread. Throws what they raise.
void check_signals();

// A communicator as Python needs it: Ctrl-C ends its waits, and no failure goes unnoticed.
class Link : public std::enable_shared_from_this<Link> {
 public:
  static std::shared_ptr<Link> make(Communicator comm, std::vector<int> global_ranks);
  // Before the interpreter ends, as tutti's threads may need it to let go of tensors.
  static void close_all(bool abort_pending);

  std::shared_ptr<Communicator> comm() const;
  // PyTorch's numbers for the ranks of tutti's job, since new_group may connect a job of its own.
  // Empty if they are the same.
  const std::vector<int>& global_ranks() const { return global_ranks_; }
  // Throws a DistBackendError.
  [[noreturn]] void report(const Error& error);
  // For a failure of a call whose future is already complete. Unless a call reports it first, it is
  // raised in the main thread, before that trains on or saves the call's undefined output.
  void report_late(const Error& error);

  // A call has been captured in a graph, whose replays nobody follows. From now on any failure is
  // reported late.
  void watch_replays();

  // False after `patience`, unless that is zero. An exception from a signal handler aborts.
  bool poll(const std::function<bool()>& is_done, std::chrono::milliseconds patience = {});
  // For a call that blocks until other ranks come.
  void run_interruptibly(const std::function<void()>& call);
  // As Work::then; `close` waits for the callback.
  void follow(const Work& work, std::function<void(const Error*)> callback);

  void abort();
  void close();

 private:
  std::string describe(const Error& error) const;

  std::vector<int> global_ranks_;
  mutable std::mutex mutex_;
  std::shared_ptr<Communicator> comm_;
  std::atomic<int> pending_{0};
  std::atomic<bool> reported_{false};
  std::atomic<bool> watches_replays_{false};
  int process_ = 0;
};

}  // namespace tutti::pytorch
