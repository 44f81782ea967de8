#pragma once

// Ranks that are threads of one process on one GPU. CUDA cannot see that one rank's stream waits
// for another's, and may put the awaited work behind the wait in the same hardware queue, which
// would deadlock. So these ranks tell each other how many steps they have queued, and none runs
// ahead.

#include "collective/poll.h"
#include "cuda/setup/setup_context.h"

namespace tutti::cuda {

// Threads that run in step would all launch at once, and then sleep on the driver's locks. This
// spaces the launches by about the time that one holds those locks. Two threads do better without.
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
  // Collective. The barrier that ends a set-up keeps each count alive until all threads hold a
  // reference. With `gpus_share_queues`, threads on other GPUs count too.
  SameGpuThreads(const SetupContext& setup, bool gpus_share_queues)
      : health_(*setup.host_comm.health()) {
    const auto counts = setup.gather_all(&own_);
    const int own_rank = setup.host_comm.rank();
    const GpuPeerInfo& own = setup.peer_infos[own_rank];
    for (int rank = 0; rank < setup.host_comm.size(); ++rank) {
      const GpuPeerInfo& other = setup.peer_infos[rank];
      const bool shares_queues =
          gpus_share_queues ? other.process == own.process : are_same_gpu_threads(other, own);
      if (rank != own_rank && shares_queues) others_.emplace_back(rank, *counts[rank]);
    }
  }

  uint64_t queued() const { return own_->value.load(std::memory_order_relaxed); }
  void count_to(uint64_t count) { own_->value.store(count, std::memory_order_release); }
  void count_one() { count_to(queued() + 1); }

  // Blocks until each of the other threads has queued `count`. That waits for their threads, never
  // for the GPU.
  void await(const Call& call, uint64_t count) const {
    for (const auto& other : others_) {
      poll_until(health_, call, other.first,
                 [&] { return other.second->value.load(std::memory_order_acquire) >= count; });
    }
  }

  // Runs `launch` once the other threads have queued their previous step.
  template <class Launch>
  void take_step(const Call& call, Launch launch) {
    await(call, queued());
    stagger_launch(others_.size());
    launch();
    count_one();
  }

 private:
  struct alignas(2 * kCacheLine) Count {
    std::atomic<uint64_t> value{0};
  };

  Health& health_;
  std::shared_ptr<Count> own_ = std::make_shared<Count>();
  std::vector<std::pair<int, std::shared_ptr<Count>>> others_;
};

}  // namespace tutti::cuda
