#pragma once

// The kernel of the `shared-gpu` route. Processes on one GPU are time-sliced, so their kernels
// cannot wait for each other. Only rank 0 launches a kernel, which works on all ranks' buffers.

#include "cuda/kernels/coll_args.h"

namespace tutti::cuda {

// What the ranks share, in pinned host memory. The bounce buffers of ranks 1 and up follow it.
// A graph replays the same values, so the words that streams wait on are flags and not counters.
struct alignas(512) SharedGpuControl {
  // What a rank says of its step, in one word. It is positive, and below kReleased.
  struct Arrival {
    static constexpr int kSequenceBits = 24;

    uint64_t is_here : 1;
    uint64_t has_descriptor : 1;
    uint64_t signature : 36;  // Low bits only, as is the next.
    uint64_t sequence : kSequenceBits;
    uint64_t unused : 2;
  };

  struct Rank {
    // From its stream: an Arrival, once the input is ready. Publishes the descriptor. The kernel
    // clears it.
    alignas(64) uint64_t arrived;
    // From its stream: the descriptor, as in a SyncFlag, unless the offsets are 0 and the factor 1.
    uint64_t in;
    uint64_t out;
    uint64_t factor;
    alignas(64) StreamFlag done;  // From the kernel: the output is ready. The stream clears it.
  };
  Rank ranks[kMaxRanksPerGpu];
  alignas(64) uint64_t running;  // From the kernel: it is at work on registered buffers.
  uint64_t steps;                // From the kernel: how many have ended.
  uint64_t
      ending;  // From the kernel: the call's number between clearing `arrived` and setting `done`.

  // From any host: a rank has given up or has closed the communicator, and may reuse its buffers.
  alignas(64) uint64_t failed;
};

// The kernel's own state, in device memory.
struct SharedGpuState : GridState {
  uint64_t steps;  // How many have ended.
  uint64_t
      opened;  // The step whose descriptors block 0 has fetched. Publishes them, and `gave_up`.
  SyncFlag descriptors[kMaxRanksPerGpu];
};

// One launch: a whole call on registered memory, or one chunk of any other call.
struct SharedGpuStep {
  SharedGpuControl* host_control;
  SharedGpuState* state;
  // With `chunk_bytes` above 0, the other ranks' buffers are scratch memory that holds only bytes
  // [at, at + chunk_bytes) of each part, packed. Rank 0's own buffers are always whole.
  size_t at;
  size_t chunk_bytes;
};

void load_shared_gpu_kernel();
// `stream` must already wait for every rank's `arrived`.
void launch_shared_gpu(const CollArgs& args, const SharedGpuStep& gpu_step,
                       const PeerPtrs& peer_ptrs, unsigned blocks, cudaStream_t stream);

}  // namespace tutti::cuda
