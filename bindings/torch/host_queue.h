#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

namespace tutti::pytorch {

// Runs a group's collectives on CPU tensors one by one, each with its copies and its future's
// callbacks, as a stream does on a GPU. The thread starts on demand and ends when idle.
class HostQueue : public std::enable_shared_from_this<HostQueue> {
 public:
  using Task = std::function<void()>;

  // A task that a callback submits runs at once. It thus has the same place in the order on every
  // rank, however far ahead the program's own thread is.
  void submit(Task task);
  bool is_current_thread() const;
  // For a callback that waits for a later task: runs the next one, if there is one.
  void run_next();

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable has_task_;
  std::deque<Task> tasks_;
  std::atomic<size_t> size_{0};  // Of `tasks_`, for spinning. It publishes nothing.
  bool has_thread_ = false;
};

}  // namespace tutti::pytorch
