#include "collective/progress.h"

#include "collective/reentry.h"
#include "core/error.h"

namespace tutti {
namespace {

// A queue entry keeps the capacity of its buffer list for the next call, up to this many buffers.
constexpr size_t kMaxKeptBuffers = 256;

const size_t* keep(const size_t* bounds, int ranks, std::vector<size_t>& copy) {
  if (bounds == nullptr) return nullptr;
  copy.assign(bounds, bounds + ranks + 1);
  return copy.data();
}

}  // namespace

Progress::~Progress() {
  std::unique_lock lock(mutex_);
  thread_.stop(lock);
}

uint64_t Progress::submit(HostRoute& route, const Call& call, const Plan& plan) {
  const uint64_t completion_id = submitted_.load(std::memory_order_relaxed) + 1;
  if (completion_id > depth_) await(completion_id - depth_);
  if (tasks_.empty()) tasks_ = std::vector<Task>(depth_);
  Task& task = tasks_[completion_id % depth_];
  // Reserves in every entry of the queue now, so that later calls allocate nothing. The size of a
  // team never changes, so this cannot reallocate a vector that a queued task points into.
  if (const size_t hosts = plan.team.ranks.size(); task.team.capacity() < hosts) {
    for (Task& any : tasks_) {
      any.team.reserve(hosts);
      any.bounds.reserve(hosts + 1);
    }
  }
  task.route = &route;
  task.call = call;
  task.plan = plan;
  task.plan.bounds = keep(plan.bounds, plan.ranks, task.bounds);
  task.plan.whole.out_bounds = keep(plan.whole.out_bounds, plan.ranks, task.out_bounds);
  task.buffers.assign(plan.whole.buffers.begin(), plan.whole.buffers.end());
  task.plan.whole.buffers = task.buffers;
  task.team.assign(plan.team.ranks.begin(), plan.team.ranks.end());
  task.plan.team.ranks = task.team;
  if (plan.function != nullptr) task.plan.function = &(task.function = *plan.function);

  if (!call.on_device) task.pending.emplace();
  const std::lock_guard lock(mutex_);
  thread_.wake("tutti-progress", [this] { run(); });
  submitted_.store(completion_id, std::memory_order_release);
  return completion_id;
}

void Progress::sleep_on(uint64_t completion_id, microseconds time) {
  doorbell_.sleep(time, [&] { return reached(completion_id); });
}

// False when the thread should end.
bool Progress::await_task(uint64_t completion_id) {
  const auto has_task = [&] { return submitted_.load(std::memory_order_acquire) >= completion_id; };
  for (Backoff backoff(health().oversubscribed()); backoff.next() == 0us;) {
    if (has_task()) return true;
  }
  std::unique_lock lock(mutex_);
  return thread_.wait_for_work(lock, has_task);
}

void Progress::run() {
  std::optional<ExitHold::Scope> on_user_memory;
  for (uint64_t completion_id = finished_ + 1; await_task(completion_id); ++completion_id) {
    Task& task = tasks_[completion_id % depth_];
    // A device call is staged through the library's own memory, and a stream waits for the result.
    // So exit() need not stop such a call.
    if (task.call.on_device)
      on_user_memory.reset();
    else if (!on_user_memory)
      on_user_memory.emplace(health().exit_hold());
    try {
      const Reentry guard(health(), task.plan);
      if (!health().failed()) task.route->run(task.call, task.plan);
    } catch (...) {
      health().fail(current_error());
    }
    task.function = nullptr;
    task.pending.reset();
    if (task.buffers.capacity() > kMaxKeptBuffers) task.buffers = std::vector<BufferRef>();
    finished_.store(completion_id, std::memory_order_release);
    doorbell_.ring();
    if (submitted_.load(std::memory_order_relaxed) == completion_id) on_user_memory.reset();
  }
}

}  // namespace tutti
