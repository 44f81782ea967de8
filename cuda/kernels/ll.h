#pragma once

// The low-latency kernel, for small collectives on the `peer` route. ll.cuh has the protocol.

#include "cuda/kernels/coll_args.h"

namespace tutti::cuda {

// The data that goes to one rank in a step: a word from each thread, a chunk from each block.
inline constexpr unsigned kLlWordBytes = 8;
inline constexpr unsigned kLlChunkBytes = kThreads * kLlWordBytes;

void load_ll_kernel();
// `two_shot` is for allreduce only. All ranks must pass the same `two_shot` and `blocks`.
void launch_ll(const CollArgs& args, const Peers& peers, bool two_shot, unsigned blocks,
               cudaStream_t stream);

}  // namespace tutti::cuda
