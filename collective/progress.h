#pragma once

#include "collective/completion.h"
#include "collective/plan.h"
#include "core/doorbell.h"
#include "core/on_demand_thread.h"

namespace tutti {

// Runs host work in the background, in the order of submission. Its thread starts on demand and
// ends when idle, so an unused communicator has none.
class Progress final : public Completion {
 public:
  // The limit on queued calls, here or on a stream. A further call waits for the oldest to finish.
  static constexpr uint64_t kMaxQueued = 256;

  Progress(std::shared_ptr<Health> health, std::shared_ptr<CallbackThread> callback_thread,
           uint64_t depth = kMaxQueued)
      : Completion(std::move(health), std::move(callback_thread)), depth_(depth) {}
  ~Progress() override;

  // Keeps copies of what `plan` points to, except for the data. One thread at a time.
  uint64_t submit(HostRoute& route, const Call& call, const Plan& plan);
  // Waits for all that was submitted.
  void drain() { await(submitted_.load(std::memory_order_relaxed)); }

  bool reached(uint64_t completion_id) override {
    return finished_.load(std::memory_order_acquire) >= completion_id;
  }

 private:
  struct Task {
    HostRoute* route = nullptr;
    Call call;
    Plan plan;
    std::vector<size_t> bounds;
    std::vector<size_t> out_bounds;
    std::vector<BufferRef> buffers;
    std::vector<int> team;
    ReduceFunction function;
    std::optional<ExitHold::Pending> pending;
  };

  void sleep_on(uint64_t completion_id, microseconds time) override;
  void run();
  bool await_task(uint64_t completion_id);

  const uint64_t depth_;
  std::vector<Task> tasks_;
  std::atomic<uint64_t> submitted_{0};  // Publishes the task.
  std::atomic<uint64_t> finished_{0};   // Publishes its results, and frees its entry.
  Doorbell doorbell_;

  std::mutex mutex_;
  OnDemandThread thread_;
};

}  // namespace tutti
