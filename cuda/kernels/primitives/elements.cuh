#pragma once

// Arithmetic on elements in registers. `E` is an element type from core/arithmetic.h, and a pack
// (`Packed`) is the bits of one load, which hold one element or several. A reduction widens each
// pack to `E::Wide`, accumulates, and narrows once at the end, so narrow floats round only once.
// Conversions give the same bits as the host's in core/vectors.h.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstring>

#include "core/arithmetic.h"

namespace tutti::cuda {

template <class To, class From>
__device__ __forceinline__ To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T, int N>
struct Array {
  T items[N];
};

// The elements of one pack, widened.
template <class E, class Packed>
using Unpacked = Array<typename E::Wide, sizeof(Packed) / sizeof(typename E::Stored)>;

template <class E>
inline constexpr __nv_fp8_interpretation_t kFp8Kind =
    E::kType == DataType::f8e4m3 ? __NV_E4M3 : __NV_E5M2;

// Narrow floats convert two at a time, as the hardware does. `pair` holds both.
template <class E>
__device__ __forceinline__ float2 widen_pair(uint32_t pair) {
  if constexpr (E::kType == DataType::bf16)
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
  else if constexpr (E::kType == DataType::f16)
    return __half22float2(bits_as<__half2>(pair));
  else
    return __half22float2(__nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(pair), kFp8Kind<E>));
}

template <class E>
__device__ __forceinline__ uint32_t narrow_pair(float2 pair) {
  if constexpr (E::kType == DataType::bf16) {
    return bits_as<uint32_t>(__float22bfloat162_rn(pair));
  } else if constexpr (E::kType == DataType::f16) {
    return bits_as<uint32_t>(__float22half2_rn(pair));
  } else {
    uint32_t bits = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, kFp8Kind<E>);
    // The hardware saturates, but e5m2 must overflow to infinity, which is the next code up. 61440
    // is the least value that rounds past the largest finite one.
    if constexpr (E::kType == DataType::f8e5m2)
      bits += (fabsf(pair.x) >= 61440.F ? 1 : 0) + (fabsf(pair.y) >= 61440.F ? 0x100 : 0);
    return bits;
  }
}

template <class E>
using StoredPair = std::conditional_t<sizeof(typename E::Stored) == 1, uint16_t, uint32_t>;

template <class E, class Packed>
__device__ __forceinline__ Unpacked<E, Packed> widen(const Packed& packed) {
  constexpr int kCount = sizeof(Packed) / sizeof(typename E::Stored);
  if constexpr (!E::kNarrow) {
    return bits_as<Unpacked<E, Packed>>(packed);
  } else if constexpr (kCount == 1) {
    return {{widen_pair<E>(packed).x}};
  } else {
    const auto pairs = bits_as<Array<StoredPair<E>, kCount / 2>>(packed);
    Array<float2, kCount / 2> wide;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) wide.items[i] = widen_pair<E>(pairs.items[i]);
    return bits_as<Unpacked<E, Packed>>(wide);
  }
}

template <class E, class Packed>
__device__ __forceinline__ Packed narrow(const Unpacked<E, Packed>& wide) {
  constexpr int kCount = sizeof(Packed) / sizeof(typename E::Stored);
  if constexpr (!E::kNarrow) {
    return bits_as<Packed>(wide);
  } else if constexpr (kCount == 1) {
    return static_cast<Packed>(narrow_pair<E>({wide.items[0], 0}));
  } else {
    Array<StoredPair<E>, kCount / 2> pairs;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i)
      pairs.items[i] = narrow_pair<E>({wide.items[2 * i], wide.items[2 * i + 1]});
    return bits_as<Packed>(pairs);
  }
}

// Multiplies by a rank's own factor, and rounds to the element type.
template <class E, class Packed>
__device__ __forceinline__ Packed rescale(const Packed& packed, double factor) {
  if constexpr (!E::kFloat) {
    return packed;
  } else {
    auto wide = widen<E>(packed);
#pragma unroll
    for (auto& item : wide.items) item *= static_cast<typename E::Wide>(factor);
    return narrow<E, Packed>(wide);
  }
}

template <class E, Op O, int N>
__device__ __forceinline__ void accumulate(Array<typename E::Wide, N>& total,
                                           const Array<typename E::Wide, N>& next) {
  using Wide = typename E::Wide;
#pragma unroll
  for (int i = 0; i < N; ++i)
    total.items[i] = static_cast<Wide>(combine<O, Operand<Wide, O>>(total.items[i], next.items[i]));
}

// Divides the total if the reduction is an average, and narrows it. Sets `overflows` if a float
// average is out of range; the caller must then use `average_finitely`.
template <class E, class Packed>
__device__ __forceinline__ Packed finish(Unpacked<E, Packed> total, const Reduction& reduction,
                                         bool& overflows) {
  if (reduction.divisor != 1) {
#pragma unroll
    for (auto& item : total.items) {
      if constexpr (E::kFloat) {
        item /= reduction.float_divisor<typename E::Wide>();
        overflows |= fabs(item) > largest<E>();
      } else {
        item = divide(item, reduction.divisor);
      }
    }
  }
  return narrow<E, Packed>(total);
}

// The average of `count` packs of floats whose sum may overflow. `load(i)` gives pack i. Keeps a
// second sum of terms scaled down by kHeadroom, for the elements whose plain sum overflows.
template <class E, class Packed, class Load>
__device__ __forceinline__ Packed average_finitely(int count, const Reduction& reduction,
                                                   Load load) {
  using Wide = typename E::Wide;
  auto plain = widen<E>(load(0));
  auto scaled = plain;
  for (Wide& item : scaled.items) item *= kHeadroom;
#pragma unroll 1
  for (int i = 1; i < count; ++i) {
    auto next = widen<E>(load(i));
    accumulate<E, Op::sum>(plain, next);
    for (Wide& item : next.items) item *= kHeadroom;
    accumulate<E, Op::sum>(scaled, next);
  }
  const Wide divisor = reduction.float_divisor<Wide>();
#pragma unroll
  for (size_t i = 0; i < sizeof plain / sizeof(Wide); ++i)
    plain.items[i] = finite_average<E>(plain.items[i] / divisor, scaled.items[i] / divisor);
  return narrow<E, Packed>(plain);
}

}  // namespace tutti::cuda
