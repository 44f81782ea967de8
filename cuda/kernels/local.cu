// Kernels on one rank's own buffers.

#include "cuda/kernels/primitives/launch.cuh"
#include "cuda/kernels/primitives/loops.cuh"
#include "cuda/kernels/primitives/spin_guard.cuh"

namespace tutti::cuda {
namespace {

// Here, since a lone rank allocates no device memory.
__device__ Tally tallies[LocalFold::kTallies];

TUTTI_KERNEL void tutti_fold(const __grid_constant__ LocalFold fold) {
  __shared__ Move move;
  if (threadIdx.x == 0) {
    move = {{fold.buffers, 0, nullptr, fold.sources, -1},
            {fold.buffers + fold.first_sink, 0, nullptr, fold.sinks, -1},
            fold.bytes,
            fold.factor != 1 ? &fold.factor : nullptr,
            fold.sources > 1 || fold.reduction.divisor != 1};
    move.share_with_grid(fold.tally >= 0 && fold.is_long ? &tallies[fold.tally].deck : nullptr);
  }
  __syncthreads();
  await_previous_kernel();
  run(move, threadIdx.x / kLanes, fold.reduction);
  if (fold.tally >= 0) hand_in_ticket({0, fold.ticket, 0, fold.status}, tallies[fold.tally]);
}

// Each piece has an equal number of blocks, or else blocks take several.
TUTTI_KERNEL void tutti_pack(const __grid_constant__ Pack pack) {
  await_previous_kernel();
  admit_next_kernel();
  const unsigned parts = max(gridDim.x / pack.count, 1U);
  for (unsigned item = blockIdx.x; item < pack.count * parts; item += gridDim.x) {
    const unsigned piece = item / parts;
    const Range part = Range{0, pack.sizes[piece]}.share(item % parts, parts, 128);
    const Ends own = Ends::user(pack.pieces[piece] + part.begin);
    const Ends packed = Ends::one(&pack.packed, pack.offsets[piece] + part.begin);
    copy({pack.unpack ? packed : own, pack.unpack ? own : packed, part.size}, threadIdx.x / kLanes);
  }
}

}  // namespace

void load_local_kernels() { load(tutti_fold, tutti_pack); }

void launch_fold(const LocalFold& fold, unsigned blocks, cudaStream_t stream) {
  launch<tutti_fold>({blocks}, stream, fold);
}

void launch_pack(const Pack& pack, unsigned blocks, cudaStream_t stream) {
  launch<tutti_pack>({blocks}, stream, pack);
}

}  // namespace tutti::cuda
