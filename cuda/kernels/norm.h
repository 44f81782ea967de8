#pragma once

// The kernels of `allreduce_rms_norm`. core/rms_norm.h defines their arithmetic.

#include "core/rms_norm.h"
#include "cuda/kernels/simple.h"

namespace tutti::cuda {

// The norm alone, of a sum that is already there. It waits for no other rank.
void load_local_norm_kernel();
// One for each row, up to about as many as a large GPU runs at once.
inline unsigned local_norm_blocks(size_t rows) {
  return rows < 256 ? static_cast<unsigned>(rows) : 256;
}
void launch_local_norm(const NormArgs& norm, cudaStream_t stream);

// The allreduce of `args` and the norm in one kernel, on the `peer` and `pinned` routes. Each block
// takes whole rows. All ranks must pass the same `steps` and `blocks`.
void load_fused_norm_kernels();
// A block's rows, each padded to 16 bytes, must fit in one Simple slot.
void launch_norm_in_one_step(const CollArgs& args, const Peers& peers, const NormArgs& norm,
                             unsigned blocks, cudaStream_t stream);
void launch_simple_norm(const CollArgs& args, const Peers& peers, const NormArgs& norm,
                        SimpleSteps steps, unsigned blocks, cudaStream_t stream);

// The same by the LL protocol, on `peer`. Returns whether this rank can launch it, which takes
// Hopper's clusters.
bool load_ll_norm_kernels(int ranks);
// Each row has 2, 4 or 8 of the blocks, and at most kLlChunkBytes for each.
void launch_ll_norm(const CollArgs& args, const Peers& peers, const NormArgs& norm, unsigned blocks,
                    cudaStream_t stream);

}  // namespace tutti::cuda
