#pragma once

#include <cuda/atomic>

#include "cuda/kernels/primitives/elements.cuh"
#include "cuda/kernels/primitives/launch.cuh"

namespace tutti::cuda {

using ::cuda::memory_order_acquire;
using ::cuda::memory_order_relaxed;
using ::cuda::memory_order_release;

// For words that the host or another GPU uses too.
__device__ __forceinline__ auto shared(uint64_t& word) {
  return ::cuda::atomic_ref<uint64_t, ::cuda::thread_scope_system>(word);
}

__device__ __forceinline__ uint64_t nanoseconds() {
  uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// One thread's wait. When it lasts, it tells the host, and ends when the host says so. Its own
// deadline counts only where no monitor watches it, since a GPU runs on while its job is suspended.
class Patience {
 public:
  __device__ Patience(const Duty& duty, Tally& tally, uint32_t step)
      : duty_(duty), tally_(tally), step_(step) {}
  __device__ ~Patience() { restart(0); }

  // The wait is over, and the next is for `step`.
  __device__ void restart(uint32_t step) {
    if (announced_) shared(duty_.status->stall).store(0, memory_order_relaxed);
    announced_ = false;
    start_ = 0;
    step_ = step;
  }

  // False when it is time to give up.
  __device__ bool holds(int peer, bool disputed = false) {
    return ++spins_ % 128 != 0 || look_up(peer, disputed);
  }

 private:
  __device__ bool look_up(int peer, bool disputed) {
    const uint64_t now = nanoseconds();
    if (start_ == 0) start_ = looked_ = now;
    if (shared(tally_.gave_up).load(memory_order_relaxed) != 0) return false;
    // Block 0 normally speaks for all, but it may have finished.
    if (now - looked_ < (blockIdx.x == 0 ? 1'000'000 : 40'000'000)) return true;
    looked_ = now;

    Status& status = *duty_.status;
    const auto word =
        bits_as<uint64_t>(StallWord{static_cast<uint64_t>(peer), disputed, step_, duty_.sequence});
    if (shared(status.abort).load(memory_order_relaxed) == 0) {
      // Of many waiting threads the first speaks, so that the word stays the same.
      if (disputed || shared(status.stall).load(memory_order_relaxed) == 0) {
        shared(status.stall).store(word, memory_order_relaxed);
        announced_ = true;
      }
      if (now - start_ < duty_.patience_ns ||
          shared(status.is_watched).load(memory_order_relaxed) != 0)
        return true;
      shared(status.expired).store(word, memory_order_release);
    }
    shared(tally_.gave_up).store(1, memory_order_release);
    return false;
  }

  const Duty& duty_;
  Tally& tally_;
  uint32_t step_;
  uint32_t spins_ = 0;
  uint64_t start_ = 0;
  uint64_t looked_ = 0;
  bool announced_ = false;
};

// All threads call it last. True in one thread of the grid, which then sees all that the grid
// wrote.
__device__ __forceinline__ bool is_last_to_finish(Tally& tally) {
  __syncthreads();
  if (threadIdx.x != 0) return false;
  if (gridDim.x == 1) return true;
  __threadfence();
  return atomicInc(&tally.finished_blocks, gridDim.x - 1) == gridDim.x - 1;
}

// All threads call it last.
__device__ __forceinline__ void hand_in_ticket(const Duty& duty, Tally& tally) {
  admit_next_kernel();
  if (duty.ticket != 0 && is_last_to_finish(tally))
    shared(duty.status->done).store(duty.ticket, memory_order_release);
}

__device__ __forceinline__ Geometry geometry_of(const Task& task) {
  Geometry geometry = task.geometry;
  if (geometry.bounds != nullptr) geometry.bounds = task.bounds;
  return geometry;
}

}  // namespace tutti::cuda
