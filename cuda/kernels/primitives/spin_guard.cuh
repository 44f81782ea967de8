#pragma once

// How a kernel waits without hanging, and how it tells its host that it has finished.

#include <cuda/atomic>

#include "cuda/kernels/coll_args.h"
#include "cuda/kernels/primitives/elements.cuh"
#include "cuda/kernels/primitives/launch.cuh"

namespace tutti::cuda {

using ::cuda::memory_order_acquire;
using ::cuda::memory_order_relaxed;
using ::cuda::memory_order_release;

// Atomic access to a word that the host or another GPU uses too.
template <class Word>
__device__ __forceinline__ auto system_atomic(Word& word) {
  jitter();
  return ::cuda::atomic_ref<Word, ::cuda::thread_scope_system>(word);
}

// Guards one thread's spin loop, like NCCL's checkAbort. A long wait is reported in
// `Status::stall`, where the host's watchdog finds it, and ends when the host sets `Status::abort`.
// The kernel's own timeout counts only if there is no watchdog, since a GPU runs on while its job
// is suspended.
class SpinGuard {
 public:
  __device__ SpinGuard(const KernelContext& context, GridState& grid_state, uint32_t step)
      : context_(context), grid_state_(grid_state), step_(step) {}
  __device__ ~SpinGuard() { restart(0); }

  // Ends this wait, withdraws its report if there was one, and begins a wait for `step`.
  __device__ void restart(uint32_t step) {
    if (reported_ != kNobody) system_atomic(context_.status->stall).store(0, memory_order_relaxed);
    reported_ = kNobody;
    start_ = 0;
    step_ = step;
  }

  // Call after each failed poll of `peer`. Returns false when the thread must give up.
  __device__ bool keep_waiting(int peer, bool mismatched = false) {
    return ++spins_ % kSpinsPerCheck != 0 || check_abort(peer, mismatched);
  }
  // Whether the next `keep_waiting` looks at its arguments.
  __device__ bool is_due() const { return (spins_ + 1) % kSpinsPerCheck == 0; }

 private:
  static constexpr uint32_t kSpinsPerCheck = 128;
  static constexpr int kNobody = -1;

  __device__ bool check_abort(int peer, bool mismatched) {
    const uint64_t now = nanoseconds();
    if (start_ == 0) start_ = last_host_check_ = now;
    if (system_atomic(grid_state_.gave_up).load(memory_order_relaxed) != 0) return false;
    // Host memory is slow to read. Block 0 looks every millisecond, and tells the other blocks
    // through `gave_up`. They look too, but rarely, since block 0 may have finished.
    if (now - last_host_check_ < (blockIdx.x == 0 ? 1'000'000 : 40'000'000)) return true;
    last_host_check_ = now;

    Status& status = *context_.status;
    const auto word = bits_as<uint64_t>(
        StallWord{static_cast<uint64_t>(peer), mismatched, step_, context_.sequence});
    if (system_atomic(status.abort).load(memory_order_relaxed) == 0) {
      // The first waiting thread reports, and again once it waits for another rank. A mismatch says
      // more, and replaces any report but a mismatch. So the word changes only with progress.
      const uint64_t report = system_atomic(status.stall).load(memory_order_relaxed);
      const bool has_news = mismatched || (reported_ != kNobody && reported_ != peer);
      if (report == 0 || (has_news && bits_as<StallWord>(report).mismatched == 0)) {
        system_atomic(status.stall).store(word, memory_order_relaxed);
        reported_ = peer;
      }
      if (now - start_ < context_.timeout_ns ||
          system_atomic(status.is_watched).load(memory_order_relaxed) != 0)
        return true;
      system_atomic(status.expired).store(word, memory_order_release);
    }
    // Ends the other threads' waits. The release orders `expired`, the reason, before it.
    system_atomic(grid_state_.gave_up).store(1, memory_order_release);
    return false;
  }

  const KernelContext& context_;
  GridState& grid_state_;
  uint32_t step_;
  uint32_t spins_ = 0;
  uint64_t start_ = 0;
  uint64_t last_host_check_ = 0;
  int reported_ = kNobody;  // The rank that this thread has reported.
};

// All threads call it after their last store. Returns true in one thread of the last block to get
// here. A release by that thread then publishes all that the grid wrote.
__device__ __forceinline__ bool is_last_to_finish(GridState& grid_state) {
  __syncthreads();
  if (threadIdx.x != 0) return false;
  if (gridDim.x == 1) return true;
  __threadfence();  // Orders the block's stores before its count.
  // The last block's increment wraps the counter to 0, ready for the next kernel.
  return atomicInc(&grid_state.finished_blocks, gridDim.x - 1) == gridDim.x - 1;
}

// All threads call it last. The store to `Status::done` publishes the call's output.
__device__ __forceinline__ void signal_completion(const KernelContext& context,
                                                  GridState& grid_state) {
  pdl_trigger();
  if (context.replay.calls != 0 && blockIdx.x == 0 && threadIdx.x == 0) {
    atomicAdd(&grid_state.replayed.calls, context.replay.calls);
    atomicAdd(&grid_state.replayed.bytes, context.replay.bytes);
  }
  if (context.completion_id != 0 && is_last_to_finish(grid_state))
    system_atomic(context.status->done).store(context.completion_id, memory_order_release);
}

// The call's shape, with `bounds` pointing to the copy that the device can read.
__device__ __forceinline__ CollShape shape_of(const CollArgs& args) {
  CollShape shape = args.shape;
  if (shape.bounds != nullptr) shape.bounds = args.bounds;
  return shape;
}

}  // namespace tutti::cuda
