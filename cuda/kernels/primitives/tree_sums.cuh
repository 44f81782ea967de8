#pragma once

// The levels of the norm's sum of squares, whose order core/rms_norm.h defines.

#include "cuda/kernels/primitives/elements.cuh"
#include "cuda/kernels/primitives/tiles.cuh"

namespace tutti::cuda {

// Adds a thread's values as a binary tree, neighbours first.
template <int N>
__device__ __forceinline__ float add_in_thread(Array<float, N> values) {
#pragma unroll
  for (int distance = 1; distance < N; distance *= 2) {
#pragma unroll
    for (int i = 0; i < N; i += 2 * distance) values.items[i] += values.items[i + distance];
  }
  return values.items[0];
}

// The same for the values of the first `Lanes` lanes.
template <unsigned Lanes>
__device__ __forceinline__ float add_in_warp(float value) {
#pragma unroll
  for (unsigned distance = 1; distance < Lanes; distance *= 2) {
    const int partner = threadIdx.x % kWarpSize ^ distance;
    value += bits_as<float>(__shfl_sync(kWholeWarp, bits_as<unsigned>(value), partner));
  }
  return value;
}

}  // namespace tutti::cuda
