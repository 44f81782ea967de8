#pragma once

// The low-latency kernels, for small collectives on the `peer` and `pinned` routes. ll.cuh has the
// protocol.

#include "cuda/kernels/coll_args.h"

namespace tutti::cuda {

// The data that goes to one rank in a step: a word from each thread, a chunk from each block.
inline constexpr unsigned kLlWordBytes = 8;
inline constexpr unsigned kLlChunkBytes = kThreads * kLlWordBytes;

void load_ll_kernels(int ranks);
// `two_shot` is for allreduce only. All ranks must pass the same `two_shot` and `blocks`.
void launch_ll(const CollArgs& args, const Peers& peers, bool two_shot, unsigned blocks,
               cudaStream_t stream);

void load_ll_sum_kernels(int ranks);
// For an allreduce that sums f32, f16 or bf16: in one shot, of at most kLlChunkBytes for each
// block.
void launch_ll_sum(const CollArgs& args, const Peers& peers, bool two_shot, unsigned blocks,
                   cudaStream_t stream);

}  // namespace tutti::cuda
