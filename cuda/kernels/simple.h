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

}  // namespace tutti::cuda
