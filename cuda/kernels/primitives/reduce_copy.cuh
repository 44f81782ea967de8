#pragma once

// The one primitive of the kernels: a block reads some sources, folds them left to right, and
// stores the result in some sinks. With one source that is a copy.
//
// A few threads plan moves into shared memory, and each kernel runs them from one place. That
// keeps the planning out of the loops' registers, and the loops' code to one copy.

#include "cuda/kernels/context.h"

namespace tutti::cuda {

// `count` addresses: `table[i] + offset`, but `own_address` for number `own`. That one is the
// user's buffer, which is used once and so kept out of the cache. As a sink it may be null.
struct PtrList {
  std::byte* const* table;
  size_t offset;
  std::byte* own_address;
  int count;
  int own;

  __device__ static PtrList user(const std::byte* address) {
    return {nullptr, 0, const_cast<std::byte*>(address), 1, 0};
  }
  __device__ static PtrList one(std::byte* const* entry, size_t offset) {
    return {entry, offset, nullptr, 1, -1};
  }

  __device__ std::byte* operator[](int i) const {
    return i == own ? own_address : table[i] + offset;
  }
  __device__ unsigned misalignment() const {
    unsigned bits = 0;
#pragma unroll 1
    for (int i = 0; i < count; ++i)
      bits |= static_cast<unsigned>(reinterpret_cast<uintptr_t>((*this)[i]));
    return bits % 16;
  }
};

struct ReduceCopy {
  ReduceCopy() = default;
  __device__ ReduceCopy(const PtrList& sources, const PtrList& sinks, size_t bytes,
                        const double* factors = nullptr, bool reduces = false)
      : sources(sources),
        sinks(sinks),
        bytes(bytes),
        factors(factors),
        tile_counter(nullptr),
        misalignment(sources.misalignment() | sinks.misalignment()),
        reduces(reduces),
        whole_grid(false) {}

  // All blocks have this move. They take its tiles in turn, or draw them from a counter that starts
  // and ends at 0.
  __device__ void share_with_grid(uint32_t* counter) {
    whole_grid = true;
    tile_counter = counter;
  }
  __device__ bool is_copy() const { return !reduces && factors == nullptr; }
  // The bytes that go 16 at a time.
  __device__ size_t body() const { return misalignment == 0 ? bytes / 16 * 16 : 0; }

  PtrList sources;
  PtrList sinks;
  size_t bytes;
  const double* factors;  // One for each source, or null.
  uint32_t* tile_counter;
  unsigned misalignment;
  bool reduces;  // Or else one source passes, whatever the kernel's reduction.
  bool whole_grid;
};

}  // namespace tutti::cuda
