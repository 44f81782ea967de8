#pragma once

// Siblings are ranks that are threads of one process on one GPU. CUDA cannot see that one's stream
// waits for another's, and may put the awaited work behind the wait, or behind what follows it. So
// siblings tell each other how much they have queued, and none runs ahead.

#include "cuda/routes/route.h"

namespace tutti::cuda {

// Siblings in step would all launch at once, and then sleep on the driver's locks. This starts them
// about as far apart as a launch holds those. Two do better without.
inline void stagger_launch(size_t other_threads) {
  constexpr auto kGap = 1us;
  alignas(2 * kCacheLine) static std::atomic<Deadline> free_at{};
  if (other_threads < 2) return;
  const Deadline now = Clock::now();
  Deadline free = free_at.load(std::memory_order_relaxed);
  while (
      !free_at.compare_exchange_weak(free, std::max(free, now) + kGap, std::memory_order_relaxed)) {
  }
  while (Clock::now() < free) {
  }
}

class SameGpuThreads {
 public:
  // Collective. The barrier that ends a set-up keeps each count alive until all have their share.
  explicit SameGpuThreads(const SetupContext& setup) : health_(*setup.host_comm.health()) {
    const auto counts = setup.host_comm.gather_all(setup.call, &own_);
    const int own_rank = setup.host_comm.rank();
    for (int rank = 0; rank < setup.host_comm.size(); ++rank) {
      if (rank != own_rank &&
          are_same_gpu_threads(setup.peer_infos[rank], setup.peer_infos[own_rank]))
        others_.emplace_back(rank, *counts[rank]);
    }
  }

  uint64_t queued() const { return own_->value.load(std::memory_order_relaxed); }
  void count_one() { own_->value.store(queued() + 1, std::memory_order_release); }

  // Blocks until each has queued `count`. That waits for their threads, never for the GPU.
  void await(const Call& call, uint64_t count) const {
    for (const auto& [rank, theirs] : others_) {
      for (Waiter waiter(health_, call); theirs->value.load(std::memory_order_acquire) < count;) {
        std::this_thread::sleep_for(std::min(waiter.pause(rank), 1000us));
      }
    }
  }

  void stagger() const { stagger_launch(others_.size()); }

 private:
  struct alignas(2 * kCacheLine) Count {
    std::atomic<uint64_t> value{0};
  };

  Health& health_;
  std::shared_ptr<Count> own_ = std::make_shared<Count>();
  std::vector<std::pair<int, std::shared_ptr<Count>>> others_;
};

}  // namespace tutti::cuda
