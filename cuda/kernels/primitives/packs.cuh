#pragma once

// Access to a user's floats of 16 or 32 bits, 16 bytes at a time, whatever their alignment and
// count. `left` is the number of bytes from the address to the end of the data.

#include "cuda/kernels/primitives/elements.cuh"

namespace tutti::cuda {

inline constexpr size_t kPackBytes = sizeof(uint4);

__device__ __forceinline__ bool is_whole_pack(const std::byte* address, size_t left) {
  return left >= kPackBytes && reinterpret_cast<uintptr_t>(address) % kPackBytes == 0;
}

// What lies past the end reads as zero. The rare case is a loop that is not unrolled, so that it
// takes few registers and little code.
__device__ __forceinline__ uint4 load_pack(const std::byte* from, size_t left) {
  if (is_whole_pack(from, left)) return *reinterpret_cast<const uint4*>(from);
  uint4 pack{};
#pragma unroll 1
  for (int half = static_cast<int>(min(left, kPackBytes) / 2) - 1; half >= 0; --half) {
    pack = {pack.x << 16 | reinterpret_cast<const uint16_t*>(from)[half],
            pack.y << 16 | pack.x >> 16, pack.z << 16 | pack.y >> 16, pack.w << 16 | pack.z >> 16};
  }
  return pack;
}

__device__ __forceinline__ void store_pack(std::byte* to, uint4 pack, size_t left) {
  if (is_whole_pack(to, left)) {
    *reinterpret_cast<uint4*>(to) = pack;
    return;
  }
#pragma unroll 1
  for (int half = 0; half < static_cast<int>(min(left, kPackBytes) / 2); ++half) {
    reinterpret_cast<uint16_t*>(to)[half] = static_cast<uint16_t>(pack.x);
    pack = {pack.x >> 16 | pack.y << 16, pack.y >> 16 | pack.z << 16, pack.z >> 16 | pack.w << 16,
            pack.w >> 16};
  }
}

}  // namespace tutti::cuda
