#include "host_queue.h"

#include <thread>

#include "interpreter.h"

namespace tutti::pytorch {
namespace {

constexpr auto kSpinTime = 200us;  // Waking a thread takes longer than a small call.
constexpr auto kIdleLifetime = 1s;

thread_local const HostQueue* current_queue = nullptr;

}  // namespace

void HostQueue::submit(Task task) {
  if (is_current_thread()) return task();
  {
    const std::lock_guard lock(mutex_);
    if (!has_thread_) start_thread("tutti-torch", [self = shared_from_this()] { self->run(); });
    has_thread_ = true;
    tasks_.push_back(std::move(task));
    ++size_;
  }
  has_task_.notify_one();
}

bool HostQueue::is_current_thread() const { return current_queue == this; }

void HostQueue::run_next() {
  std::unique_lock lock(mutex_);
  if (tasks_.empty()) return;
  const Task task = std::move(tasks_.front());
  tasks_.pop_front();
  --size_;
  lock.unlock();
  task();
}

void HostQueue::run() {
  using Clock = std::chrono::steady_clock;
  current_queue = this;
  while (true) {
    for (const auto end = Clock::now() + kSpinTime; size_ == 0 && Clock::now() < end;)
      std::this_thread::yield();
    {
      std::unique_lock lock(mutex_);
      has_thread_ = has_task_.wait_for(lock, kIdleLifetime, [&] { return !tasks_.empty(); });
      if (!has_thread_) return;
    }
    run_next();
  }
}

}  // namespace tutti::pytorch
