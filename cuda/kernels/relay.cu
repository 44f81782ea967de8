#include "cuda/kernels/primitives/loops.cuh"
#include "cuda/kernels/primitives/poison.cuh"
#include "cuda/kernels/relay.h"

namespace tutti::cuda {
namespace {

// Chunk `number` of a part. A failure releases the stream while the host may be writing the bounds,
// so the result is kept within the buffer whatever they are.
__device__ Range chunk_of_part(const RelayStep& step, const size_t* bounds, int part, size_t number,
                               size_t capacity) {
  const size_t end = min(__ldcv(bounds + part + 1), capacity);
  const size_t begin = min(__ldcv(bounds + part), end) + number * step.chunk_bytes;
  return {begin, Range::clip(end, begin, step.chunk_bytes)};
}

// Piece `piece` of `pieces` of one of the two copies for `peer`. This rank's own part takes one
// copy, straight to its place.
__device__ ReduceCopy plan_piece(const RelayStep& step, int peer, bool receives, unsigned piece,
                                 unsigned pieces) {
  const bool is_own = peer == step.rank;
  if (receives && (is_own || step.number < RelayStep::kLag)) return {{}, {}, 0};
  const size_t number = receives ? step.number - RelayStep::kLag : step.number;
  const Range cell{peer * step.chunk_bytes, step.chunk_bytes};
  const bool writes_output = receives || is_own;
  const Range from =
      receives ? cell : chunk_of_part(step, step.bounds, peer, number, step.dynamic.in_bytes);
  const Range to = writes_output ? chunk_of_part(step, step.bounds + step.ranks + 1, peer, number,
                                                 step.dynamic.out_bytes)
                                 : cell;
  const Range range = Range{0, min(from.size, to.size)}.shard(piece, pieces, kGpuCacheLine);
  return {receives ? PtrList::one(&step.incoming, from.begin + range.begin)
                   : PtrList::user(step.in + from.begin + range.begin),
          writes_output ? PtrList::user(step.out + to.begin + range.begin)
                        : PtrList::one(&step.outgoing, to.begin + range.begin),
          range.size};
}

// Each rank has two copies, and each copy is cut into as many pieces as there are blocks for it.
TUTTI_KERNEL void tutti_relay_step(const __grid_constant__ RelayStep step) {
  __shared__ ReduceCopy op;
  pdl_wait();
  if (__syncthreads_or(threadIdx.x == 0 && __ldcv(step.has_failed) != 0) != 0) {
    if (!step.is_last) return;
    const Range range =
        Range{0, step.dynamic.out_bytes}.shard(blockIdx.x, gridDim.x, kGpuCacheLine);
    fill_with_nan(step.out + range.begin, range.size);
    for (int peer = threadIdx.x; peer < step.ranks; peer += kThreads)
      step.dynamic.out_counts[peer] = 0;
    return;
  }
  const unsigned copies = 2 * step.ranks;
  const unsigned pieces = max(gridDim.x / copies, 1U);
  for (unsigned item = blockIdx.x; item < copies * pieces; item += gridDim.x) {
    if (threadIdx.x == 0)
      op = plan_piece(step, item % copies / 2, item % 2 != 0, item / copies, pieces);
    __syncthreads();  // Publishes `op`.
    if (op.bytes > 0) copy(op, threadIdx.x / kWarpSize);
    __syncthreads();  // Ends its use.
  }
  const size_t* out_bounds = step.bounds + step.ranks + 1;
  for (int peer = threadIdx.x; peer < step.ranks && step.is_last && blockIdx.x == 0;
       peer += kThreads) {
    step.dynamic.out_counts[peer] =
        (__ldcv(out_bounds + peer + 1) - __ldcv(out_bounds + peer)) / step.dynamic.element;
  }
}

}  // namespace

void load_relay_kernel() { load<tutti_relay_step>(); }

void launch_relay_step(const RelayStep& step, unsigned blocks, cudaStream_t stream) {
  launch<tutti_relay_step>({blocks, false}, stream, step);
}

}  // namespace tutti::cuda
