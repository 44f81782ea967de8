#pragma once

// Copies of users' data on the host.

#include <algorithm>
#include <cstdint>
#include <span>

#include "core/types.h"

namespace tutti {

// Sixteen bytes at any address, which every processor moves at once.
struct __attribute__((packed, may_alias)) UnalignedVector {
  char __attribute__((vector_size(16))) bytes;
};
static_assert(alignof(UnalignedVector) == 1);

// Like memcpy, but the pointers may be null if there are no bytes.
//
// From about 2 KiB, glibc copies with `rep movsb`. On AMD's Zen 3 that is 15 times slower if `to`
// is 1 to 31 bytes further into its page than `from`, as a large block from malloc is after a slot.
inline void copy_bytes(std::byte* to, const std::byte* from, size_t bytes) {
  const size_t ahead = (reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(from)) % 4096;
  size_t at = 0;
  if (bytes >= 2 * kKiB && ahead > 0 && ahead < 32) {
#pragma GCC unroll 4
    for (; at + sizeof(UnalignedVector) <= bytes; at += sizeof(UnalignedVector))
      *reinterpret_cast<UnalignedVector*>(to + at) =
          *reinterpret_cast<const UnalignedVector*>(from + at);
  }
  std::copy_n(from + at, bytes - at, to + at);
}

// Copies `buffer` to `out`, and then `in` to `buffer`. In one loop, their cache misses overlap.
inline void drain_and_refill(std::byte* buffer, std::span<std::byte> out,
                             std::span<const std::byte> in) {
  const size_t both = std::min(out.size(), in.size()) / kCacheLine * kCacheLine;
  for (size_t at = 0; at < both; at += sizeof(UnalignedVector)) {
    const UnalignedVector arrived = *reinterpret_cast<UnalignedVector*>(buffer + at);
    *reinterpret_cast<UnalignedVector*>(buffer + at) =
        *reinterpret_cast<const UnalignedVector*>(in.data() + at);
    *reinterpret_cast<UnalignedVector*>(out.data() + at) = arrived;
  }
  copy_bytes(out.data() + both, buffer + both, out.size() - both);
  copy_bytes(buffer + both, in.data() + both, in.size() - both);
}

}  // namespace tutti
