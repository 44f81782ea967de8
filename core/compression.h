#pragma once

// The one definition of the compressed formats. Kernels apply it to scalars, and the host to
// vectors, so both give the same bits.
//
// Data is encoded in blocks of 32 elements. In `bf16` each element is rounded on its own. In `int8`
// a block has a power of two as its scale, and each element is a multiple of that, from -126 to
// 126. Scaling is then exact, and a decoded block can be encoded again without loss.

#include <cstddef>

#include <tutti/options.h>

#include "core/arithmetic.h"

namespace tutti {

inline constexpr size_t kBlockElements = 32;

// An int8 block is the scale's exponent, and then the codes.
constexpr size_t encoded_block_bytes(Compression format) {
  return format == Compression::int8 ? 1 + kBlockElements : 2 * kBlockElements;
}
// The last block is padded with zeros.
constexpr size_t encoded_bytes(Compression format, size_t count) {
  return (count + kBlockElements - 1) / kBlockElements * encoded_block_bytes(format);
}
constexpr bool saves_bytes(Compression format, DataType type) {
  return format != Compression::none &&
         encoded_block_bytes(format) < kBlockElements * size_of(type);
}

// In these, F is `float` or a vector of them, and I is `int32_t` or a vector as long.

// A finite value stays finite when it is rounded to bf16.
template <class F>
TUTTI_INLINE F within_bf16(F value) {
  constexpr float kTop = largest<Element<DataType::bf16, uint16_t, float>>();
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  value = ((value > kTop) & (value < kInfinity)) ? F{} + kTop : value;
  return ((value < -kTop) & (value > -kInfinity)) ? F{} - kTop : value;
}

namespace int8 {

inline constexpr int32_t kInfinityBits = 0x7f800000;
inline constexpr int32_t kInfinityCode = 127;  // And its negative.
inline constexpr int32_t kNanCode = -128;

// The bits of the value's magnitude, which order as it does. 0 for NaN and infinity.
template <class I, class F>
TUTTI_INLINE I finite_magnitude(F value) {
  const I magnitude = __builtin_bit_cast(I, value) & 0x7fffffff;
  return magnitude < kInfinityBits ? magnitude : I{};
}

// The biased exponent of the least normal scale at which the magnitude `largest` is at most 126.
TUTTI_INLINE int32_t exponent_for(int32_t largest) {
  // 126 is 2^6 with the mantissa 0x7c0000. A larger mantissa carries into the exponent.
  const int32_t exponent = ((largest + 0x3ffff) >> 23) - 6;
  return exponent > 1 ? exponent : 1;
}

TUTTI_INLINE float power_of_two(int32_t biased_exponent) {
  return __builtin_bit_cast(float, biased_exponent << 23);
}

// Adding this rounds a small float to an integer, which is then in the sum's low bits.
inline constexpr float kRounder = 0x1.8p23F;
inline constexpr int32_t kRounderBits = 0x4b400000;

template <class I, class F>
TUTTI_INLINE I encode(F value, int32_t exponent) {
  const I bits = __builtin_bit_cast(I, value);
  I code = __builtin_bit_cast(I, value * power_of_two(254 - exponent) + kRounder) - kRounderBits;
  code = (bits & 0x7fffffff) == kInfinityBits ? (bits >> 31 | 1) * kInfinityCode : code;
  return (bits & 0x7fffffff) > kInfinityBits ? I{} + kNanCode : code;
}

// A value that was rounded up past the largest finite element E becomes that element.
template <class E, class F, class I>
TUTTI_INLINE F decode(I code, int32_t exponent) {
  constexpr float kTop = largest<E>();
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  F value = (__builtin_bit_cast(F, code + kRounderBits) - kRounder) * power_of_two(exponent);
  value = value > kTop ? F{} + kTop : value;
  value = value < -kTop ? F{} - kTop : value;
  value = code == kInfinityCode ? F{} + kInfinity : value;
  value = code == -kInfinityCode ? F{} - kInfinity : value;
  return code == kNanCode ? F{} + std::numeric_limits<float>::quiet_NaN() : value;
}

}  // namespace int8

// Work on `count` elements of `reduction.type`, which is f32, f16 or bf16. The values are those of
// `plain_source`, or if that is null the reduction of the encoded sources, left to right in
// `float`. They are encoded into `encoded_sink`, and `plain_sink` then gets what that decodes to.
// Either sink may be null, and `plain_sink` may be `plain_source`.
struct CompressArgs {
  Compression format;
  Reduction reduction;
  size_t count;
  const std::byte* plain_source = nullptr;
  const std::byte* const* encoded_sources = nullptr;
  size_t source_count = 0;
  std::byte* encoded_sink = nullptr;
  std::byte* plain_sink = nullptr;
};

// On the host, with the fastest build of the loops.
void compress(const CompressArgs& args);

}  // namespace tutti
