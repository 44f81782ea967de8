#include "cuda/kernels/primitives/launch.cuh"
#include "cuda/kernels/primitives/poison.cuh"
#include "cuda/kernels/simple.cuh"

namespace tutti::cuda {
namespace {

// The bytes of `buffer` that lie in this block's range of the batch.
__device__ __forceinline__ Range own_bytes_of(const BatchArgs::Entry& buffer, Range block) {
  const size_t begin = max(block.begin, buffer.range.begin) - buffer.range.begin;
  const size_t end = Range::clip(block.begin + block.size, buffer.range.begin, buffer.range.size);
  return {begin, end > begin ? end - begin : 0};
}

// A batch of allreduces, with no packing. Each block:
//   1. takes each buffer that its range touches through the rounds of run_simple;
//   2. if a wait was given up, fills its bytes of those buffers with NaN;
//   3. counts itself finished. The last block reports completion to the host.
TUTTI_KERNEL void tutti_simple_batch(const __grid_constant__ CollArgs args,
                                     const __grid_constant__ Peers peers, const SimpleSteps steps,
                                     const __grid_constant__ BatchArgs batch) {
  __shared__ Range block;
  __shared__ int first;  // The block's buffers are [first, end).
  __shared__ int end;
  if (threadIdx.x == 0) {
    block = range_of_block(args);
    first = end = 0;
  }
  __syncthreads();
  // A thread for each buffer. They are in order, so only one thread finds each edge.
  if (const int i = threadIdx.x; i < batch.count) {
    const auto is_own = [&](int index) {
      return index >= 0 && index < batch.count &&
             own_bytes_of(batch.buffers[index], block).size > 0;
    };
    if (is_own(i) && !is_own(i - 1)) first = i;
    if (is_own(i) && !is_own(i + 1)) end = i + 1;
  }
  pdl_wait();
  BlockSync sync(args, peers);  // Its barrier publishes `first` and `end`.

  bool complete = true;
#pragma unroll 1
  for (int i = first; i < end && complete; ++i) {
    prepare_simple(args, peers, steps, [&] {
      const BatchArgs::Entry& buffer = batch.buffers[i];
      return SimpleWork{buffer.data, buffer.data, own_bytes_of(buffer, block)};
    });
    complete = run_simple(args, peers, steps, sync);
    __syncthreads();  // All warps have finished with this buffer's plan.
  }
  sync.finish(complete, [&] {
    for (int i = first; i < end && args.has_floats; ++i) {
      const Range range = own_bytes_of(batch.buffers[i], block);
      fill_with_nan(batch.buffers[i].data + range.begin, range.size);
    }
  });
}

}  // namespace

void load_simple_batch_kernel() { load<tutti_simple_batch>(); }

void launch_simple_batch(const CollArgs& args, const Peers& peers, SimpleSteps steps,
                         const BatchArgs& batch, unsigned blocks, cudaStream_t stream) {
  launch<tutti_simple_batch>({blocks, !args.is_long, !peers.on_one_gpu()}, stream, args, peers,
                             steps, batch);
}

}  // namespace tutti::cuda
