#include "cuda/kernels/ll.cuh"
#include "cuda/kernels/primitives/launch.cuh"
#include "cuda/kernels/primitives/poison.cuh"

namespace tutti::cuda {
namespace {

TUTTI_KERNEL void tutti_ll(const __grid_constant__ CollArgs args,
                           const __grid_constant__ Peers peers, const bool two_shot) {
  __shared__ uint64_t arrived[kMaxLocalRanks * kThreads];
  pdl_wait();
  BlockSync sync(args, peers);
  const bool complete = two_shot ? ll_two_shot(args, peers.rank, sync, arrived + threadIdx.x)
                                 : ll_one_shot(args, peers.rank, sync, arrived + threadIdx.x);
  sync.finish(complete, [&] {
    const size_t each = (two_shot ? args.shape.ranks : 1) * kThreads * 8;
    for (size_t at = blockIdx.x * each; at < args.shape.bytes; at += gridDim.x * each)
      poison_output(args, peers.rank, {at, each});
  });
}

}  // namespace

void load_ll_kernel() { load(tutti_ll); }

void launch_ll(const CollArgs& args, const Peers& peers, bool two_shot, unsigned blocks,
               cudaStream_t stream) {
  launch<tutti_ll>({blocks}, stream, args, peers, two_shot);
}

}  // namespace tutti::cuda
