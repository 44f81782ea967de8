#pragma once

// What host code that needs no CUDA must know of the kernels.

#include <cstddef>

namespace tutti::cuda {

// The most ranks that the kernels are built for.
inline constexpr int kMaxLocalRanks = 16;
// The LL kernel keeps a word of every rank in registers, and so takes fewer.
inline constexpr int kMaxLlRanks = 8;
// CUDA gives a process 8 hardware queues by default, and more processes wait long for time slices.
inline constexpr int kMaxRanksPerGpu = 8;
// So many communicators' kernels can wait on a GPU at once, as when ranks call in different orders.
// `explain_delay` quotes the number.
inline constexpr unsigned kMaxWaitingGroups = 8;

// Of a batch in one launch, whose arguments list them.
inline constexpr size_t kMaxBatchBuffers = 128;

inline constexpr unsigned kThreads = 512;  // In a block, unless a launch asks for fewer.
// The least work that is worth another block: two 16-byte accesses for each thread.
inline constexpr size_t kMinBlockBytes = kThreads * 32UL;

// The longest row of a norm that LL carries: 8,192 elements of 16 bits.
inline constexpr size_t kMaxLlRowBytes = 16 * 1024;
// The most blocks in a cluster that all GPUs with clusters allow.
inline constexpr unsigned kMaxClusterBlocks = 8;

}  // namespace tutti::cuda
