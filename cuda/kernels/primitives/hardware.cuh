#pragma once

// All that the kernels need beyond CUDA C++: PTX, and what only some GPUs have. The tests' emulator
// has its own version of this header.

#include <cuda_runtime_api.h>

#include <cstdint>

namespace tutti::cuda {

// What CUDA's launch functions know a kernel by.
template <auto Kernel>
const void* entry_of() {
  return reinterpret_cast<const void*>(Kernel);
}

__device__ __forceinline__ uint64_t nanoseconds() {
  uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Stands before each access to memory that other ranks use. In a build with TUTTI_JITTER, it now
// and then holds the thread up for as long as 16 us, which shakes races out.
__device__ __forceinline__ void jitter() {
#ifdef TUTTI_JITTER
  const auto seed = static_cast<uint32_t>(clock64()) + threadIdx.x / 32 * 40503 + blockIdx.x;
  const uint32_t random = seed * 2654435761U;
  if (random >> 28 == 0) __nanosleep(random >> 14 & 0x3fff);
#endif
}

// These two access 16 bytes as two relaxed 8-byte atomics of system scope, in one instruction.
__device__ __forceinline__ void store_halves(uint4* to, ulonglong2 halves) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(halves.x),
               "l"(halves.y)
               : "memory");
}

__device__ __forceinline__ ulonglong2 load_halves(const uint4* from) {
  ulonglong2 halves;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(halves.x), "=l"(halves.y)
               : "l"(from)
               : "memory");
  return halves;
}

// From Hopper on, starts loading a range into L2. Both arguments must be multiples of 16.
__device__ __forceinline__ void prefetch_to_l2(uintptr_t begin, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(begin), "r"(bytes));
#endif
}

// These two are for a cluster of 32 warps, from Hopper on. All its threads call each once.
// A block must have joined before another writes to its shared memory.
__device__ __forceinline__ void join_cluster() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive_relaxed();
#endif
}

// Takes a value that is the same throughout the warp. Lane i gets that of the cluster's warp i.
__device__ __forceinline__ float gather_in_cluster(float value) {
#if __CUDA_ARCH__ >= 900
  __shared__ float of_warps[32];
  const unsigned lane = threadIdx.x % 32;
  float* own = of_warps + (__clusterRelativeBlockRank() * blockDim.x + threadIdx.x) / 32;
  __cluster_barrier_wait();
  if (lane < __clusterSizeInBlocks())
    *static_cast<float*>(__cluster_map_shared_rank(own, lane)) = value;
  __cluster_barrier_arrive();  // A release, which the wait acquires.
  __cluster_barrier_wait();
  value = of_warps[lane];
#endif
  return value;
}

}  // namespace tutti::cuda
