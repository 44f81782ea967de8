#pragma once

// Makes a .cu file compile as C++. The build includes it ahead of each.

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstdlib>

#include "tests/emulator/blocks.h"

// After CUDA's headers, which must give their host versions.
#define __CUDACC__
#undef __shared__
#undef __forceinline__
#undef __grid_constant__
#undef __launch_bounds__
#define __shared__ static thread_local  // A block has a thread of the host to itself.
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)

using std::fabs;
using tutti::emulator::blockDim;
using tutti::emulator::blockIdx;
using tutti::emulator::gridDim;
using tutti::emulator::threadIdx;

inline int __syncthreads_or(int vote) { return tutti::emulator::synchronize_block(vote != 0); }
inline int __syncthreads_and(int vote) { return !__syncthreads_or(vote == 0); }
inline void __syncthreads() { __syncthreads_or(0); }
inline void __threadfence() { std::atomic_thread_fence(std::memory_order_seq_cst); }
inline void __threadfence_system() { __threadfence(); }

// The kernels always name the whole warp.
inline unsigned __shfl_sync(unsigned /*mask*/, unsigned value, int lane) {
  return tutti::emulator::gather_in_warp(value)[lane];
}
inline unsigned __shfl_up_sync(unsigned mask, unsigned value, unsigned back) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane >= back ? lane - back : lane);
}
inline unsigned __ballot_sync(unsigned /*mask*/, bool vote) {
  const unsigned* votes = tutti::emulator::gather_in_warp(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= votes[lane] << lane;
  return bits;
}
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }

template <class A, class B>
auto max(A a, B b) {
  return a > b ? a : b;
}
template <class A, class B>
auto min(A a, B b) {
  return a < b ? a : b;
}
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }

inline unsigned atomicInc(unsigned* word, unsigned most) {
  const std::atomic_ref counter(*word);
  unsigned old = counter;
  while (!counter.compare_exchange_weak(old, old >= most ? 0 : old + 1)) {
  }
  return old;
}

template <class T>
T atomicAdd(T* word, T value) {
  return std::atomic_ref(*word).fetch_add(value);
}
template <class T>
T atomicOr(T* word, T bits) {
  return std::atomic_ref(*word).fetch_or(bits);
}

// A GPU faults on a misaligned access.
template <class T>
T& accessed(const T* address, bool is_store) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof(T) != 0) std::abort();
  tutti::emulator::note_access(address, sizeof(T), is_store);
  return *const_cast<T*>(address);
}
template <class T>
T __ldcg(const T* from) {
  return accessed(from, false);
}
template <class T>
void __stcg(T* to, const T& value) {
  accessed(to, true) = value;
}
#define __ldcs __ldcg
#define __ldcv __ldcg
#define __stcs __stcg
