// Kernels on one rank's own buffers.

#include "cuda/kernels/local.h"
#include "cuda/kernels/primitives/launch.cuh"
#include "cuda/kernels/primitives/loops.cuh"
#include "cuda/kernels/primitives/spin_guard.cuh"

namespace tutti::cuda {
namespace {

// Here, since a lone rank allocates no device memory.
__device__ GridState grid_states[LocalReduceArgs::kGridStates];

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
  __syncthreads();
  pdl_wait();
  run(op, threadIdx.x / kWarpSize, args.reduction);
  if (args.grid_state >= 0)
    signal_completion({0, args.completion_id, 0, args.status}, grid_states[args.grid_state]);
}

// Each piece has an equal number of blocks, or else blocks take several.
TUTTI_KERNEL void tutti_pack(const __grid_constant__ PackArgs pack) {
  pdl_wait();
  pdl_trigger();
  const unsigned parts = max(gridDim.x / pack.count, 1U);
  for (unsigned item = blockIdx.x; item < pack.count * parts; item += gridDim.x) {
    const unsigned chunk_bytes = item / parts;
    const Range part = Range{0, pack.sizes[chunk_bytes]}.shard(item % parts, parts, 128);
    const PtrList own = PtrList::user(pack.buffers[chunk_bytes] + part.begin);
    const PtrList packed = PtrList::one(&pack.packed, pack.offsets[chunk_bytes] + part.begin);
    copy({pack.unpack ? packed : own, pack.unpack ? own : packed, part.size},
         threadIdx.x / kWarpSize);
  }
}

}  // namespace

void load_local_kernels() { load(tutti_local_reduce, tutti_pack); }

void launch_local_reduce(const LocalReduceArgs& args, unsigned blocks, cudaStream_t stream) {
  launch<tutti_local_reduce>({blocks}, stream, args);
}

void launch_pack(const PackArgs& pack, unsigned blocks, cudaStream_t stream) {
  launch<tutti_pack>({blocks}, stream, pack);
}

}  // namespace tutti::cuda
