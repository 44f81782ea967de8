// Kernels on one rank's own buffers.

#include "cuda/kernels/local.h"
#include "cuda/kernels/primitives/launch.cuh"
#include "cuda/kernels/primitives/loops.cuh"
#include "cuda/kernels/primitives/spin_guard.cuh"

namespace tutti::cuda {
namespace {

// A global, since a communicator of one rank allocates no device memory.
__device__ GridState grid_states[LocalReduceArgs::kGridStates];

// Reduces or copies between one rank's buffers:
//   1. thread 0 of each block plans the one operation, which the whole grid shares;
//   2. all warps run it;
//   3. given a GridState, the last block reports completion to the host.
TUTTI_KERNEL void tutti_local_reduce(const __grid_constant__ LocalReduceArgs args) {
  __shared__ ReduceCopy op;
  if (threadIdx.x == 0) {
    op = {{args.buffers, 0, nullptr, args.sources, -1},
          {args.buffers + args.first_sink, 0, nullptr, args.sinks, -1},
          args.bytes,
          args.factor != 1 ? &args.factor : nullptr,
          args.sources > 1 || args.reduction.divisor != 1};
    op.share_with_grid(args.grid_state >= 0 && args.is_long
                           ? &grid_states[args.grid_state].tile_counter
                           : nullptr);
  }
  __syncthreads();  // Publishes `op`. Planning reads only arguments, so it may precede pdl_wait.
  pdl_wait();
  run(op, threadIdx.x / kWarpSize, args.reduction);
  if (args.grid_state >= 0)
    signal_completion({0, args.completion_id, 0, args.status}, grid_states[args.grid_state]);
}

// Copies segments to or from the packed buffer. Every segment is cut into the same number of
// ranges, one for each of its blocks. With more segments than blocks, a block copies several.
TUTTI_KERNEL void tutti_pack(const __grid_constant__ PackArgs pack) {
  pdl_wait();
  pdl_trigger();
  const unsigned ranges = max(gridDim.x / pack.count, 1U);
  for (unsigned item = blockIdx.x; item < pack.count * ranges; item += gridDim.x) {
    const unsigned segment = item / ranges;
    const Range range = Range{0, pack.sizes[segment]}.shard(item % ranges, ranges, kGpuCacheLine);
    const PtrList user = PtrList::user(pack.buffers[segment] + range.begin);
    const PtrList packed = PtrList::one(&pack.packed, pack.offsets[segment] + range.begin);
    copy({pack.unpack ? packed : user, pack.unpack ? user : packed, range.size},
         threadIdx.x / kWarpSize);
  }
}

}  // namespace

void load_local_kernels() { load<tutti_local_reduce, tutti_pack>(); }

void launch_local_reduce(const LocalReduceArgs& args, unsigned blocks, cudaStream_t stream) {
  launch<tutti_local_reduce>({blocks}, stream, args);
}

void launch_pack(const PackArgs& pack, unsigned blocks, cudaStream_t stream) {
  launch<tutti_pack>({blocks}, stream, pack);
}

}  // namespace tutti::cuda
