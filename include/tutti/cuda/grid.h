#pragma once

// Launch sizes and a grid-stride loop, for kernels of your own.

#include <cstddef>

namespace tutti::cuda {

/// Enough blocks of `threads` for `count` items, but from 1 to `most`.
constexpr unsigned blocks_for(std::size_t count, std::size_t threads,
                              unsigned most = 4096) noexcept {
  const std::size_t blocks = count / threads + (count % threads != 0 ? 1 : 0);
  return blocks < 1 ? 1 : blocks < most ? static_cast<unsigned>(blocks) : most;
}

#ifdef __CUDACC__
/// Calls `body(i)` for each i below `count`, spread over the grid, whatever its size.
template <class Body>
__device__ void for_each_index(std::size_t count, Body body) {
  const std::size_t stride = std::size_t{gridDim.x} * blockDim.x;
  for (std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += stride)
    body(i);
}
#endif

}  // namespace tutti::cuda
