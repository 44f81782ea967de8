#pragma once

// The kernel for large collectives on unregistered memory on the `peer` and `pinned` routes.
// simple.cuh has the protocol.

#include "cuda/kernels/coll_args.h"

namespace tutti::cuda {

struct SimpleSteps {
  uint32_t bytes : 31;    // What a block sends to one rank in a step. At most a slot.
  uint32_t two_shot : 1;  // For allreduce, reduce and broadcast only.
};

void load_simple_kernel();
// All ranks must pass the same `steps` and `blocks`.
void launch_simple(const CollArgs& args, const Peers& peers, SimpleSteps steps, unsigned blocks,
                   cudaStream_t stream);

// The buffers of a batch, laid end to end with gaps. Blocks share that range evenly, so the gaps
// spread small buffers over many blocks. None is empty.
struct BatchArgs {
  struct Entry {
    std::byte* data;
    Range range;
  };
  int count;
  Entry buffers[kMaxBatchBuffers];
};

void load_simple_batch_kernel();
// An allreduce of each buffer in place. `args.shape.bytes` is where the last one ends.
void launch_simple_batch(const CollArgs& args, const Peers& peers, SimpleSteps steps,
                         const BatchArgs& batch, unsigned blocks, cudaStream_t stream);

}  // namespace tutti::cuda
