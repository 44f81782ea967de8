#pragma once

#include "collective/completion.h"
#include "collective/plan.h"
#include "core/doorbell.h"
#include "core/on_demand_thread.h"

namespace tutti {

// Runs host work in the background, in the order of submission. Its thread starts on demand and
// ends when idle, so an unused group has none.
class Progress final : public Timeline {
 public:
  // The most calls that may be queued, here or on a stream. One more waits for the oldest.
  static constexpr uint64_t kMostQueued = 256;

  Progress(std::shared_ptr<Health> health, std::shared_ptr<Notifier> notifier,
           uint64_t depth = kMostQueued)
      : Timeline(std::move(health), std::move(notifier)), depth_(depth) {}
  ~Progress() override;

  // Keeps copies of what `plan` points to, but for its buffers. One thread at a time.
  uint64_t submit(HostRoute& route, const Call& call, const Plan& plan);
  // Waits for all that was submitted.
  void drain() { await(submitted_.load(std::memory_order_relaxed)); }

  bool reached(uint64_t ticket) override {
    return finished_.load(std::memory_order_acquire) >= ticket;
  }

 private:
  struct Task {
    HostRoute* route = nullptr;
    Call call;
    Plan plan;
    std::vector<size_t> bounds;
    std::vector<size_t> out_bounds;
    std::vector<Piece> pieces;
    std::vector<int> team;
    ReduceFunction function;
    std::optional<ExitHold::Pending> pending;
  };

  void nap(uint64_t ticket, microseconds time) override;
  void run();
  bool await_task(uint64_t ticket);

  const uint64_t depth_;
  std::vector<Task> tasks_;
  std::atomic<uint64_t> submitted_{0};  // Publishes the task.
  std::atomic<uint64_t> finished_{0};   // Publishes its results, and frees its place.
  Bell bell_;

  std::mutex mutex_;
  OnDemandThread thread_;
};

}  // namespace tutti
