#pragma once

// The kernel of a compressed allreduce, reduce-scatter, allgather or broadcast on the `pinned`
// route. core/compression.h defines the formats.

#include "core/compression.h"
#include "cuda/kernels/coll_args.h"

namespace tutti::cuda {

void load_compressed_kernel();
// A block sends one rank `chunk` elements in a step. Those are whole blocks of the format, and must
// fit in a Simple slot once encoded. All ranks must pass the same `chunk` and `blocks`.
void launch_compressed(const CollArgs& args, const Peers& peers, Compression format, uint32_t chunk,
                       unsigned blocks, cudaStream_t stream);

}  // namespace tutti::cuda
