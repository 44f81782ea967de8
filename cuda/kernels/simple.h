#pragma once

// The kernel for large collectives on unregistered memory on the `peer` route. simple.cuh has the
// protocol.

#include "cuda/kernels/coll_args.h"

namespace tutti::cuda {

void load_simple_kernel();
// `two_shot` is for allreduce, reduce and broadcast only. All ranks must pass the same `two_shot`
// and `blocks`.
void launch_simple(const CollArgs& args, const Peers& peers, bool two_shot, unsigned blocks,
                   cudaStream_t stream);

}  // namespace tutti::cuda
