#pragma once

#include "cuda/kernels/primitives/spin_guard.cuh"

namespace tutti::cuda {

// The barrier between block b of this rank and block b of every other rank, and the addresses of
// those blocks' slots in scratch memory. Blocks with different indices never wait for each other.
//
// The blocks take the same numbered steps. In a step, a block
//   1. stores data in its slots in the other ranks' scratch memory;
//   2. signals each rank, by writing a header to its SyncFlag in that rank's scratch memory;
//   3. waits for each rank's header. So a block polls only its own GPU's memory.
//
// Even and odd steps have separate slots and flags. A rank that signals step n has finished reading
// step n - 1, so the signal also frees that step's slots for step n + 1.
//
// Every thread has its own BlockSync, and all threads of a block must make the same calls to
// begin_step, barrier, has_given_up and finish, which synchronize the block.
class BlockSync {
 public:
  __device__ BlockSync(const CollArgs& args, const Peers& peers)
      : args_(args),
        peers_(peers),
        ranks_(args.shape.ranks),
        step_(__ldcg(&control(peers.rank).steps[blockIdx.x]) + kFirstStep) {}

  __device__ uint32_t step() const { return step_; }
  // Marks an LL word as this step's. Never 0, which is what a cleared slot holds.
  __device__ uint32_t flag() const { return step_ | 0x80000000U; }
  // Thread r signals and polls rank r. False for this rank's own number, and past the last rank.
  __device__ bool has_peer() const { return threadIdx.x < ranks_ && threadIdx.x != peers_.rank; }

  __device__ SpinGuard guard() const { return {args_, control(peers_.rank), step_}; }

  // Whether a kernel of this rank has given up a call. All threads get the same answer. A later
  // call must then not start: a slow peer may still be reading the slots that it would overwrite.
  __device__ bool has_given_up() const {
    return __syncthreads_or(threadIdx.x == 0 && __ldcg(&control(peers_.rank).gave_up) != 0) != 0;
  }

  // Holds half of the signature, so ranks that disagree on a call do not pass the barrier.
  __device__ uint64_t header(uint32_t step) const {
    return uint64_t{step} << 32 | args_.signature >> 32;
  }

  __device__ void begin_step() {
    ++step_;
    if (step_ % (1U << 30) < 2) clear_ll_slots();  // Two steps in a row, for both parities.
  }

  __device__ Control& control(int rank) const {
    return *reinterpret_cast<Control*>(peers_.scratch[rank]);
  }
  // Flags and slots lie in the scratch memory of `target`, and are written by `source`.
  __device__ SyncFlag& sync_flag(int target, int source, uint32_t step) const {
    return control(target).sync_flag[blockIdx.x][step % 2][source];
  }
  __device__ SyncFlag& sync_flag(int target, int source) const {
    return sync_flag(target, source, step_);
  }
  __device__ uint4* ll_slot(int target, int source) const {
    return ll_slot(target, source, step_ % 2);
  }
  // The slot for even steps. Add `simple_offset(step)` to get any step's.
  __device__ std::byte* simple_slot(int target, int source) const {
    return peers_.scratch[target] + sizeof(Control) +
           peers_.blocks * 2 * ranks_ * Peers::kLlSlotBytes +
           (blockIdx.x * 2 * ranks_ + source) * peers_.simple_slot_bytes;
  }
  __device__ size_t simple_offset(uint32_t step) const {
    return step % 2 * ranks_ * peers_.simple_slot_bytes;
  }

  // Signals this step to every rank, and waits for every rank's signal. Returns false, in all
  // threads, if the call is given up.
  //
  // With `publishes`, the signal is a release, and publishes all that the block has stored. LL data
  // carries its own flags, and saves that fence. All threads run `meanwhile` once the block's work
  // for the step is finished, so that warps without a peer can plan while the first warp waits.
  template <class Meanwhile>
  __device__ bool barrier(bool publishes, Meanwhile meanwhile) const {
    __syncthreads();  // Orders every thread's loads and stores before the signals.
    meanwhile();
    bool arrived = true;
    if (has_peer()) {
      const uint64_t header = this->header(step_);
      const auto theirs = system_atomic(sync_flag(threadIdx.x, peers_.rank).header);
      if (publishes)
        theirs.store(header, memory_order_release);
      else
        theirs.store(header, memory_order_relaxed);

      // The acquire pairs with the peer's release. Another header for this step means another call.
      const auto ours = system_atomic(sync_flag(peers_.rank, threadIdx.x).header);
      SpinGuard guard = this->guard();
      for (uint64_t seen = 0; arrived && (seen = ours.load(memory_order_acquire)) != header;) {
        // A flag that nobody has written yet is not a header of step 0.
        arrived = guard.keep_waiting(threadIdx.x, seen != 0 && seen >> 32 == step_);
      }
    }
    // Passes on to the whole block what the polling threads have acquired.
    return __syncthreads_and(arrived) != 0;
  }

  __device__ bool barrier(bool publishes) const {
    return barrier(publishes, [] {});
  }

  // Ends the kernel: saves the step for the next call, and reports completion. Before that, all
  // threads run `on_failure` if any thread has not `succeeded`.
  template <class OnFailure>
  __device__ void finish(bool succeeded, OnFailure on_failure) const {
    Control& own = control(peers_.rank);
    if (__syncthreads_and(succeeded) == 0) on_failure();
    if (threadIdx.x == 0) own.steps[blockIdx.x] = step_ - kFirstStep;
    signal_completion(args_, own);
  }

 private:
  // Steps start just before the counter wraps, so that every run tests the wrap.
  static constexpr uint32_t kFirstStep = -64U;

  __device__ uint4* ll_slot(int target, int source, uint32_t parity) const {
    return reinterpret_cast<uint4*>(peers_.scratch[target] + sizeof(Control) +
                                    ((blockIdx.x * 2 + parity) * ranks_ + source) *
                                        Peers::kLlSlotBytes);
  }

  // Flags repeat every 2^31 steps. Clears the next step's slots, so that no word which has lain
  // there that long passes for new.
  __device__ void clear_ll_slots() const {
    __syncthreads();  // All threads have finished reading the last step, which used these slots.
    for (unsigned source = 0; source < ranks_; ++source)
      ll_slot(peers_.rank, source, (step_ + 1) % 2)[threadIdx.x] = {};
    __threadfence_system();  // The zeros land before a peer can learn that the slots are free.
  }

  const CollArgs& args_;
  const Peers& peers_;
  unsigned ranks_;
  uint32_t step_;
};

}  // namespace tutti::cuda
