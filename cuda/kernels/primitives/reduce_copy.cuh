#pragma once

// The primitive that moves the kernels' data, like NCCL's reduceCopy: read some sources, reduce
// them left to right, and store the result in some sinks. With one source that is a copy.
//
// A few threads plan these operations into shared memory, and then the whole block runs them
// (loops.cuh), from one place in each kernel. Planning thus takes no registers from the loops, and
// a kernel holds the loops' code only once.

#include "cuda/kernels/context.h"

namespace tutti::cuda {

// The `count` sources or sinks of an operation. Address i is `table[i] + offset`, except that
// address `own` is `own_address`; `own` may be -1. That address is in this rank's user buffer,
// which is touched once, and so is accessed with a hint to evict it from the cache first. A null
// sink is skipped.
struct PtrList {
  std::byte* const* table;
  size_t offset;
  std::byte* own_address;
  int count;
  int own;

  // One address in this rank's user buffer.
  __device__ static PtrList user(const std::byte* address) {
    return {nullptr, 0, const_cast<std::byte*>(address), 1, 0};
  }
  // The one address `*entry + offset`. `entry` must stay valid until the operation has run.
  __device__ static PtrList one(std::byte* const* entry, size_t offset) {
    return {entry, offset, nullptr, 1, -1};
  }

  __device__ std::byte* operator[](int i) const {
    return i == own ? own_address : table[i] + offset;
  }
  // The low four bits of all addresses, ORed: 0 if all are aligned to 16 bytes.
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

  // Divides the operation among all blocks, each of which must run it. The blocks claim tiles from
  // `counter`, which starts and ends at 0, or take them round-robin if `counter` is null.
  __device__ void share_with_grid(uint32_t* counter) {
    whole_grid = true;
    tile_counter = counter;
  }
  __device__ bool is_copy() const { return !reduces && factors == nullptr; }
  // How many bytes, from the start, can be accessed 16 at a time.
  __device__ size_t body() const { return misalignment == 0 ? bytes / 16 * 16 : 0; }

  PtrList sources;
  PtrList sinks;
  size_t bytes;
  const double* factors;  // Scale the sources, one factor for each. May be null.
  uint32_t* tile_counter;
  unsigned misalignment;
  bool reduces;  // If false, there is one source, and the kernel's Reduction does not apply to it.
  bool whole_grid;
};

}  // namespace tutti::cuda
