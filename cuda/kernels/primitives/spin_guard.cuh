#pragma once

#include <cuda/atomic>

#include "cuda/kernels/coll_args.h"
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
class SpinGuard {
 public:
  __device__ SpinGuard(const KernelContext& context, GridState& grid_state, uint32_t step)
      : context_(context), grid_state_(grid_state), step_(step) {}
  __device__ ~SpinGuard() { restart(0); }

  // The wait is over, and the next is for `step`.
  __device__ void restart(uint32_t step) {
    if (announced_) shared(context_.status->stall).store(0, memory_order_relaxed);
    announced_ = false;
    start_ = 0;
    step_ = step;
  }

  // False when it is time to give up.
  __device__ bool keep_waiting(int peer, bool mismatched = false) {
    return ++spins_ % 128 != 0 || check_abort(peer, mismatched);
  }

 private:
  __device__ bool check_abort(int peer, bool mismatched) {
    const uint64_t now = nanoseconds();
    if (start_ == 0) start_ = looked_ = now;
    if (shared(grid_state_.gave_up).load(memory_order_relaxed) != 0) return false;
    // Block 0 normally speaks for all, but it may have finished.
    if (now - looked_ < (blockIdx.x == 0 ? 1'000'000 : 40'000'000)) return true;
    looked_ = now;

    Status& status = *context_.status;
    const auto word = bits_as<uint64_t>(
        StallWord{static_cast<uint64_t>(peer), mismatched, step_, context_.sequence});
    if (shared(status.abort).load(memory_order_relaxed) == 0) {
      // Of many waiting threads the first speaks, so that the word stays the same.
      if (mismatched || shared(status.stall).load(memory_order_relaxed) == 0) {
        shared(status.stall).store(word, memory_order_relaxed);
        announced_ = true;
      }
      if (now - start_ < context_.timeout_ns ||
          shared(status.is_watched).load(memory_order_relaxed) != 0)
        return true;
      shared(status.expired).store(word, memory_order_release);
    }
    shared(grid_state_.gave_up).store(1, memory_order_release);
    return false;
  }

  const KernelContext& context_;
  GridState& grid_state_;
  uint32_t step_;
  uint32_t spins_ = 0;
  uint64_t start_ = 0;
  uint64_t looked_ = 0;
  bool announced_ = false;
};

// All threads call it last. True in one thread of the grid, which then sees all that the grid
// wrote.
__device__ __forceinline__ bool is_last_to_finish(GridState& grid_state) {
  __syncthreads();
  if (threadIdx.x != 0) return false;
  if (gridDim.x == 1) return true;
  __threadfence();
  return atomicInc(&grid_state.finished_blocks, gridDim.x - 1) == gridDim.x - 1;
}

// All threads call it last.
__device__ __forceinline__ void signal_completion(const KernelContext& context,
                                                  GridState& grid_state) {
  pdl_trigger();
  if (context.completion_id != 0 && is_last_to_finish(grid_state))
    shared(context.status->done).store(context.completion_id, memory_order_release);
}

__device__ __forceinline__ CollShape shape_of(const CollArgs& args) {
  CollShape shape = args.shape;
  if (shape.bounds != nullptr) shape.bounds = args.bounds;
  return shape;
}

}  // namespace tutti::cuda
