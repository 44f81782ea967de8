#pragma once

#include "cuda/kernels/primitives/spin_guard.cuh"

namespace tutti::cuda {

// The barrier between block b of this rank and block b of every other rank, and the addresses of
// those blocks' slots in scratch memory. Blocks with different indices never wait for each other.
//
// The blocks take the same numbered steps. In a step, a block
//   1. stores data in its slots in the other ranks' scratch memory;
//   2. signals each rank, by writing a header to its SyncFlag in that rank's scratch memory;
//   3. waits for each rank's header. So with peer access, a block polls only its own GPU's memory.
//
// Even and odd steps have separate slots and flags. A rank that signals step n has finished reading
// step n - 1, so the signal also frees that step's slots for step n + 1.
//
// Replays of graphs may overlap with each other and with other calls. So a block locks its step
// counter while it runs. Ranks that take such calls in different orders see different signatures.
//
// Every thread has its own BlockSync. All threads of a block must construct it, and make the same
// calls to begin_step, barrier and finish.
class BlockSync {
 public:
  __device__ BlockSync(const CollArgs& args, const Peers& peers)
      : args_(args), peers_(peers), ranks_(args.shape.ranks), steps_(lock() + kFirstStep) {}

  __device__ uint32_t step() const { return static_cast<uint32_t>(steps_); }
  // What marks the two halves of an LL word as this step's. The first flag is never 0, which is
  // what a new slot holds. It repeats every 2^31 steps, so the second has the counter's high bits,
  // and the signature too: a rank in another call then sends nothing that passes.
  __device__ uint2 flags() const {
    return {step() | 0x80000000U, step() + static_cast<uint32_t>(steps_ >> 31) * 0x9e3779b1U +
                                      static_cast<uint32_t>(args_.signature)};
  }
  // Thread r signals and polls rank r. False for this rank's own number, and past the last rank.
  __device__ bool has_peer() const { return threadIdx.x < ranks_ && threadIdx.x != peers_.rank; }

  __device__ SpinGuard guard() const { return {args_, *peers_.control, step()}; }

  // Whether a kernel of this rank has given up a call. All threads get the same answer. A later
  // call must then not start: a slow peer may still be reading the slots that it would overwrite,
  // and the ranks' steps no longer belong to the same calls.
  __device__ bool has_given_up() const { return start().gave_up != 0; }

  // Holds half of the signature, so ranks that disagree on a call do not pass the barrier.
  __device__ uint64_t header(uint32_t step) const {
    return uint64_t{step} << 32 | args_.signature >> 32;
  }

  __device__ void begin_step() { ++steps_; }

  // Flags and slots lie in the scratch memory of `target`, and are written by `source`.
  __device__ SyncFlag& sync_flag(int target, int source, uint32_t step) const {
    auto& flags = *reinterpret_cast<SyncFlags*>(peers_.scratch[target]);
    return flags[blockIdx.x][step % 2][source];
  }
  __device__ SyncFlag& sync_flag(int target, int source) const {
    return sync_flag(target, source, step());
  }
  __device__ uint4* ll_slot(int target, int source) const {
    return reinterpret_cast<uint4*>(peers_.scratch[target] + sizeof(SyncFlags)) +
           ((blockIdx.x * 2 + step() % 2) * ranks_ + source) * kThreads;
  }
  // The slot for even steps. Add `simple_offset(step)` to get any step's.
  __device__ static std::byte* simple_slot(const Peers& peers, unsigned ranks, int target,
                                           int source) {
    return peers.scratch[target] + sizeof(SyncFlags) +
           peers.blocks * 2 * ranks * Peers::kLlSlotBytes +
           (blockIdx.x * 2 * ranks + source) * size_t{peers.simple_slot_bytes};
  }
  __device__ std::byte* simple_slot(int target, int source) const {
    return simple_slot(peers_, ranks_, target, source);
  }
  __device__ size_t simple_offset(uint32_t step) const {
    return step % 2 * ranks_ * peers_.simple_slot_bytes;
  }

  // Signals this step to every rank, and waits for every rank's signal. Returns false, in all
  // threads, if the call is given up.
  //
  // The signal is a release, and publishes all that the block has stored. All threads run
  // `meanwhile` once the block's work for the step is finished, so that warps without a peer can
  // plan while the first warp waits.
  template <class Meanwhile>
  __device__ bool barrier(Meanwhile meanwhile) const {
    __syncthreads();  // Orders every thread's loads and stores before the signals.
    meanwhile();
    bool arrived = true;
    if (has_peer()) {
      const uint64_t header = this->header(step());
      system_atomic(sync_flag(threadIdx.x, peers_.rank).header).store(header, memory_order_release);

      // The acquire pairs with the peer's release. Another header for this step means another call.
      const auto ours = system_atomic(sync_flag(peers_.rank, threadIdx.x).header);
      SpinGuard guard = this->guard();
      for (uint64_t seen = 0; arrived && (seen = ours.load(memory_order_acquire)) != header;) {
        arrived = guard.keep_waiting(threadIdx.x, is_of_this_step(seen));
      }
    }
    // Passes on to the whole block what the polling threads have acquired.
    return __syncthreads_and(arrived) != 0;
  }

  __device__ bool barrier() const {
    return barrier([] {});
  }

  // For a step that takes no barrier, once a wait for `peer` has grown long: swaps headers with it.
  __device__ bool is_in_another_call(int peer) const {
    system_atomic(sync_flag(peer, peers_.rank).header).store(header(step()), memory_order_relaxed);
    const uint64_t seen =
        system_atomic(sync_flag(peers_.rank, peer).header).load(memory_order_relaxed);
    return seen != header(step()) && is_of_this_step(seen);
  }

  // Saves the step for the next call, which unlocks it. The block must have synchronized since it
  // last used its slots.
  __device__ void unlock(bool succeeded) const {
    if (threadIdx.x == 0)
      __stcg(&peers_.control->steps[blockIdx.x], (steps_ - kFirstStep) | (succeeded ? 0 : kGaveUp));
  }

  // Ends the kernel: unlocks, and reports completion. Before that, all threads run `on_failure` if
  // any thread has not `succeeded`.
  template <class OnFailure>
  __device__ void finish(bool succeeded, OnFailure on_failure) const {
    succeeded = __syncthreads_and(succeeded) != 0;
    if (!succeeded) on_failure();
    unlock(succeeded);
    signal_completion(args_, *peers_.control);
  }

 private:
  // Steps start just before their low half wraps, so that every run tests the wrap.
  static constexpr unsigned long long kFirstStep = -64U;
  static constexpr unsigned long long kLocked = 1ULL << 63;
  static constexpr unsigned long long kGaveUp = 1ULL << 62;

  // What thread 0 finds as the block starts, in shared memory.
  struct Start {
    unsigned long long steps;
    uint64_t gave_up;
  };
  __device__ static Start& start() {
    __shared__ Start found;
    return found;
  }

  // Returns the steps so far. The wait needs no guard, since the holder runs and has one. Both
  // words are fetched at once, so a holder that gives up shows it in the steps too.
  __device__ unsigned long long lock() const {
    if (threadIdx.x == 0) {
      const uint64_t gave_up = __ldcg(&peers_.control->gave_up);
      unsigned long long seen = kLocked;
      while (((seen = atomicOr(&peers_.control->steps[blockIdx.x], kLocked)) & kLocked) != 0)
        jitter();
      start() = {seen & ~kGaveUp, gave_up | (seen & kGaveUp)};
    }
    __syncthreads();
    return start().steps;
  }

  // A flag that nobody has written yet is not a header of step 0.
  __device__ bool is_of_this_step(uint64_t header) const {
    return header != 0 && header >> 32 == step();
  }

  const CollArgs& args_;
  const Peers& peers_;
  unsigned ranks_;
  unsigned long long steps_;
};

}  // namespace tutti::cuda
