#pragma once

#include "cuda/kernels/primitives/spin_guard.cuh"

namespace tutti::cuda {

// A block's exchange with the same block of every other rank. They take the same numbered steps.
// In each, a block stores data in the others' scratch, posts to all, and waits for all; so it polls
// only its own GPU's memory. Steps alternate between two sets of lanes: a rank that has posted step
// n has finished reading step n - 1, which frees those lanes for step n + 1.
class BlockSync {
 public:
  __device__ BlockSync(const CollArgs& args, const Peers& peers)
      : args_(args),
        peers_(peers),
        ranks_(args.shape.ranks),
        step_(__ldcg(&control(peers.rank).steps[blockIdx.x]) + kFirstStep) {}

  __device__ uint32_t step() const { return step_; }
  // What marks a flagged word as this step's. Never 0, which is what a fresh lane holds.
  __device__ uint32_t flag() const { return step_ | 0x80000000U; }
  // Whether this thread is the one that deals with rank `threadIdx.x`.
  __device__ bool serves_a_peer() const {
    return threadIdx.x < ranks_ && threadIdx.x != peers_.rank;
  }

  __device__ SpinGuard guard() const { return {args_, control(peers_.rank), step_}; }

  // Whether a call has been given up, as all threads see it. Later ones must then not start: a slow
  // peer may still be reading what they would overwrite.
  __device__ bool has_given_up() const {
    return __syncthreads_or(threadIdx.x == 0 && __ldcg(&control(peers_.rank).gave_up) != 0) != 0;
  }

  __device__ uint64_t header(uint32_t step) const {
    return uint64_t{step} << 32 | args_.signature >> 32;
  }

  __device__ void begin_step() {
    ++step_;
    if (step_ % (1U << 30) < 2) wipe_words();
  }

  __device__ Control& control(int rank) const {
    return *reinterpret_cast<Control*>(peers_.scratch[rank]);
  }
  __device__ SyncFlag& sync_flag(int target, int source, uint32_t step) const {
    return control(target).sync_flag[blockIdx.x][step % 2][source];
  }
  __device__ SyncFlag& sync_flag(int target, int source) const {
    return sync_flag(target, source, step_);
  }
  __device__ uint4* words(int target, int source) const { return words(target, source, step_ % 2); }
  // A step's lane is `simple_offset(step)` further on.
  __device__ std::byte* simple_slot(int target, int source) const {
    return peers_.scratch[target] + sizeof(Control) +
           peers_.blocks * 2 * ranks_ * Peers::kLlSlotBytes +
           (blockIdx.x * 2 * ranks_ + source) * peers_.simple_slot_bytes;
  }
  __device__ size_t simple_offset(uint32_t step) const {
    return step % 2 * ranks_ * peers_.simple_slot_bytes;
  }

  // Posts, with all that the block has stored if `publishes`, and waits for the others. False, in
  // every thread, if the call is given up. All threads run `meanwhile` between two barriers.
  template <class Meanwhile>
  __device__ bool barrier(bool publishes, Meanwhile meanwhile) const {
    __syncthreads();
    meanwhile();
    bool arrived = true;
    if (serves_a_peer()) {
      const uint64_t header = this->header(step_);
      const auto theirs = shared(sync_flag(threadIdx.x, peers_.rank).header);
      if (publishes)
        theirs.store(header, memory_order_release);
      else
        theirs.store(header, memory_order_relaxed);

      const auto ours = shared(sync_flag(peers_.rank, threadIdx.x).header);
      SpinGuard guard = this->guard();
      for (uint64_t seen = 0; arrived && (seen = ours.load(memory_order_acquire)) != header;) {
        arrived = guard.keep_waiting(threadIdx.x, seen >> 32 == step_);
      }
    }
    return __syncthreads_and(arrived) != 0;
  }

  __device__ bool barrier(bool publishes) const {
    return barrier(publishes, [] {});
  }

  // All threads run `on_failure` unless all have `succeeded`.
  template <class OnFailure>
  __device__ void finish(bool succeeded, OnFailure on_failure) const {
    Control& own = control(peers_.rank);
    if (__syncthreads_and(succeeded) == 0) on_failure();
    if (threadIdx.x == 0) own.steps[blockIdx.x] = step_ - kFirstStep;
    signal_completion(args_, own);
  }

 private:
  // Just before the counter wraps, so that every run tests that.
  static constexpr uint32_t kFirstStep = -64U;

  __device__ uint4* words(int target, int source, uint32_t parity) const {
    return reinterpret_cast<uint4*>(peers_.scratch[target] + sizeof(Control) +
                                    ((blockIdx.x * 2 + parity) * ranks_ + source) *
                                        Peers::kLlSlotBytes);
  }

  // Clears the lanes of the next step, before a flag from 2^31 steps ago could pass for new.
  __device__ void wipe_words() const {
    __syncthreads();
    for (unsigned source = 0; source < ranks_; ++source)
      words(peers_.rank, source, (step_ + 1) % 2)[threadIdx.x] = {};
    __threadfence_system();
  }

  const CollArgs& args_;
  const Peers& peers_;
  unsigned ranks_;
  uint32_t step_;
};

}  // namespace tutti::cuda
