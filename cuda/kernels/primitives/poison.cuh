#pragma once

// A call that fails leaves NaN in its floating-point output. A program that only replays CUDA
// graphs makes no call that could report the error, and must not take stale data for a result.

#include "cuda/kernels/primitives/spin_guard.cuh"

namespace tutti::cuda {

// A value with all bits set is a NaN in every format.
inline constexpr uint64_t kNanBits = ~uint64_t{0};

// All threads of a block call these.
__device__ __noinline__ inline void fill_with_nan(std::byte* data, size_t bytes) {
  const size_t head = min(bytes, -reinterpret_cast<uintptr_t>(data) % 16);
  const size_t body = (bytes - head) / 16;
  for (size_t i = threadIdx.x; i < body; i += blockDim.x)
    reinterpret_cast<uint4*>(data + head)[i] = {~0U, ~0U, ~0U, ~0U};
  if (threadIdx.x < head) data[threadIdx.x] = std::byte{0xff};
  if (const size_t at = head + 16 * body + threadIdx.x; at < bytes) data[at] = std::byte{0xff};
}

// Fills the bytes `range` of each part of `rank`'s output with NaN.
__device__ __noinline__ inline void poison_output(const CollArgs& args, int rank, Range range) {
  const CollShape shape = shape_of(args);
  for (int source = 0; source < shape.out_parts() && args.has_floats && shape.is_target(rank);
       ++source) {
    std::byte* part = args.out + shape.out_offset(source);
    // In place, the part that a rank sends to itself is its input, and is right already.
    const int sender = shape.from == Role::root ? shape.root : source;
    if (!shape.reduces() && sender == rank && part == args.in + shape.in_offset(rank)) continue;
    fill_with_nan(part + range.begin,
                  Range::clip(shape.length(source, rank), range.begin, range.size));
  }
}

}  // namespace tutti::cuda
