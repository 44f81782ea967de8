#pragma once

// The kernel of the `shared-gpu` route. Processes on one GPU are time-sliced, so their kernels
// cannot wait for each other. Only rank 0 launches a kernel, which works on all ranks' buffers.

#include "cuda/kernels/coll_args.h"

namespace tutti::cuda {

// What the ranks share, in pinned host memory. The bounce buffers of ranks 1 and up follow it.
struct alignas(512) SharedGpuControl {
  static constexpr size_t kDescriptors = 512;  // How many steps a host may queue ahead.

  struct alignas(64) Word {
    uint64_t value;
  };
  Word arrived[kMaxRanksPerGpu];  // From each rank's stream: the last step whose input is ready.
  Word done[kMaxRanksPerGpu];     // From the kernel: the last step whose output is ready.
  // From the kernel: the last step that began on registered buffers, or 0 if that step gave up. The
  // buffers are in use until `done` reaches it.
  Word running;
  Word failed;  // From any host: a rank has given up, and may be reusing its buffers.
  // From the hosts: a ring of each rank's arguments, by step. `header` is the whole signature.
  SyncFlag descriptors[kDescriptors][kMaxRanksPerGpu];
};

// One launch: a whole call on registered memory, or one chunk of any other call.
struct SharedGpuStep {
  SharedGpuControl* host_control;
  Control* control;
  uint64_t step;  // Counts launches from 1.
  // With `chunk_bytes` above 0, the other ranks' buffers are scratch memory that holds only bytes
  // [at, at + chunk_bytes) of each part, packed. Rank 0's own buffers are always whole.
  size_t at;
  size_t chunk_bytes;
};

void load_shared_gpu_kernel();
// `stream` must already wait for every rank's `arrived` to reach the step.
void launch_shared_gpu(const CollArgs& args, const SharedGpuStep& gpu_step,
                       const PeerPtrs& peer_ptrs, unsigned blocks, cudaStream_t stream);

}  // namespace tutti::cuda
