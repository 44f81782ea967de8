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

// Wraps a Communicator for Python: Ctrl-C ends its waits, and every failure becomes an exception.
class CommHandle : public std::enable_shared_from_this<CommHandle> {
 public:
  static std::shared_ptr<CommHandle> make(Communicator comm, std::vector<int> global_ranks);
  // Call before the interpreter shuts down: tutti's threads may need the GIL to release tensors.
  static void close_all(bool abort_pending);

  std::shared_ptr<Communicator> comm() const;
  // PyTorch's global rank for each rank of the tutti job. The two differ because new_group connects
  // a separate job. Empty if they are the same.
  const std::vector<int>& global_ranks() const { return global_ranks_; }
  // Throws a DistBackendError.
  [[noreturn]] void report(const Error& error);
  // Reports the failure of a call whose future is already complete. Unless another call reports it
  // first, the error is raised asynchronously in Python's main thread, to stop the program from
  // training on or saving the call's undefined output.
  void report_async(const Error& error);

  // Starts a thread that polls for failures and passes them to `report_async`. A call captured in
  // a graph needs this, because its replays have no Work that could report an error.
  void watch_replays();

  // Waits for `is_done`, running Python's signal handlers meanwhile. If a handler raises, aborts
  // the communicator and rethrows. Returns false after `timeout`; zero means no limit.
  bool poll(const std::function<bool()>& is_done, std::chrono::milliseconds timeout = {});
  // Runs a blocking `call` on another thread, while this thread waits in `poll`.
  void run_interruptibly(const std::function<void()>& call);
  // Like Work::then, and `close` waits for the callback.
  void on_completion(const Work& work, std::function<void(const Error*)> callback);

  void abort();
  void close();

 private:
  std::string describe(const Error& error) const;

  std::vector<int> global_ranks_;
  mutable std::mutex mutex_;
  std::shared_ptr<Communicator> comm_;
  std::atomic<int> pending_{0};
  std::atomic<bool> reported_{false};  // Python knows of the failure, so report_async is silent.
  std::atomic<bool> watches_replays_{false};
  int pid_ = 0;  // A forked child must not close its parent's communicator.
};

}  // namespace tutti::pytorch
