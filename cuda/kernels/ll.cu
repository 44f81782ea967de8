#include "cuda/kernels/ll.cuh"
#include "cuda/kernels/primitives/launch.cuh"
#include "cuda/kernels/primitives/poison.cuh"

namespace tutti::cuda {
namespace {

// CUDA allows a block 48 KiB of static shared memory.
static_assert(kMaxLlRanks * kLlChunkBytes <= 48 * 1024, "`words` holds a chunk from each rank");

// A small collective on the `peer` or `pinned` route. Each block:
//   1. takes every gridDim.x-th chunk through ll_one_shot or ll_two_shot;
//   2. if a wait was given up, fills those chunks of the output with NaN;
//   3. counts itself finished. The last block reports completion to the host.
TUTTI_KERNEL void tutti_ll(const __grid_constant__ CollArgs args,
                           const __grid_constant__ Peers peers, const bool two_shot) {
  // By rank, then by thread. A thread uses only its own words, so they need no barrier.
  __shared__ uint64_t words[kMaxLlRanks * kThreads];
  pdl_wait();
  BlockSync sync(args, peers);
  const bool complete =
      !sync.has_given_up() && (two_shot ? ll_two_shot(args, peers.rank, sync, words + threadIdx.x)
                                        : ll_one_shot(args, peers.rank, sync, words + threadIdx.x));
  sync.finish(complete, [&] {
    const size_t bytes_per_block = (two_shot ? args.shape.ranks : 1) * kLlChunkBytes;
    for (size_t at = blockIdx.x * bytes_per_block; at < args.shape.bytes;
         at += gridDim.x * bytes_per_block)
      poison_output(args, peers.rank, {at, bytes_per_block});
  });
}

}  // namespace

void load_ll_kernel() { load<tutti_ll>(); }

void launch_ll(const CollArgs& args, const Peers& peers, bool two_shot, unsigned blocks,
               cudaStream_t stream) {
  launch<tutti_ll>({blocks, true, !peers.on_one_gpu()}, stream, args, peers, two_shot);
}

}  // namespace tutti::cuda
