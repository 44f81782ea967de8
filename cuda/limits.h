#pragma once

// What host code that needs no CUDA must know of the kernels.

#include <cstddef>

namespace tutti::cuda {

// The most ranks that the kernels of `peer` and `shared-gpu` are built for.
inline constexpr int kMaxLocalRanks = 8;

inline constexpr unsigned kThreads = 512;  // In each block of each kernel.
// The least work that is worth another block: two 16-byte accesses for each thread.
inline constexpr size_t kMinBlockBytes = kThreads * 32UL;

}  // namespace tutti::cuda
