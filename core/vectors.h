#pragma once

// Vectors of the width that the including file is compiled for, and their conversions between
// stored and accumulated form. Everything here is private to that file, since it is built for
// several instruction sets.

#include <cstddef>
#include <cstring>

#include "core/arithmetic.h"

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace tutti {
namespace {  // NOLINT(cert-dcl59-cpp)

#if defined(__AVX512F__)
constexpr size_t kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr size_t kVectorBytes = 32;
#else
constexpr size_t kVectorBytes = 16;
#endif

template <class T, size_t Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * Lanes)));  // NOLINT(modernize-use-using)
};
template <class T, size_t Lanes = kVectorBytes / sizeof(T)>
using Vector = typename VectorOf<T, Lanes>::type;

template <class E>
constexpr size_t kLanes = kVectorBytes / sizeof(typename E::Wide);
template <class E>
using StoredVector = Vector<typename E::Stored, kLanes<E>>;

using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using Halves = Vector<uint16_t, kVectorBytes / 4>;
using Quarters = Vector<uint8_t, kVectorBytes / 4>;

template <class To, class From>
TUTTI_INLINE To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

// In place of memcpy, which GCC cuts into halves that pass through the stack.
template <class V>
struct __attribute__((packed, may_alias)) Unaligned {
  V vector;
};

template <class V>
TUTTI_INLINE V load_vector(const std::byte* from) {
  return reinterpret_cast<const Unaligned<V>*>(from)->vector;
}

template <class V>
TUTTI_INLINE void store_vector(std::byte* to, V vector) {
  reinterpret_cast<Unaligned<V>*>(to)->vector = vector;
}

// Moves the first `bytes` of a vector, where a buffer ends inside one.
template <class V>
TUTTI_INLINE V load_partial(const std::byte* from, size_t bytes) {
  V vector{};
#ifdef __AVX512BW__
  const __m512i whole = _mm512_maskz_loadu_epi8((1ULL << bytes) - 1, from);
  std::memcpy(&vector, &whole, sizeof vector);
#else
  std::memcpy(&vector, from, bytes);
#endif
  return vector;
}

template <class V>
TUTTI_INLINE void store_partial(std::byte* to, V vector, size_t bytes) {
#ifdef __AVX512BW__
  __m512i whole{};
  std::memcpy(&whole, &vector, sizeof vector);
  _mm512_mask_storeu_epi8(to, (1ULL << bytes) - 1, whole);
#else
  std::memcpy(to, &vector, bytes);
#endif
}

// GCC changes the width of generic vectors in several steps, so x86 spells out the one instruction.
#if defined(__AVX512F__)
TUTTI_INLINE Words extend(Halves v) {
  return bits_as<Words>(_mm512_maskz_cvtepu16_epi32(0xffff, bits_as<__m256i>(v)));
}
TUTTI_INLINE Words extend(Quarters v) {
  return bits_as<Words>(_mm512_maskz_cvtepu8_epi32(0xffff, bits_as<__m128i>(v)));
}
#elif defined(__AVX2__)
TUTTI_INLINE Words extend(Halves v) {
  return bits_as<Words>(_mm256_cvtepu16_epi32(bits_as<__m128i>(v)));
}
TUTTI_INLINE Words extend(Quarters v) {
  return bits_as<Words>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bits_as<long long>(v))));
}
#else
template <class V>
TUTTI_INLINE Words extend(V v) {
  return __builtin_convertvector(v, Words);
}
#endif

TUTTI_INLINE Quarters low_bytes(Words v) {
#if defined(__AVX512F__)
  return bits_as<Quarters>(_mm512_maskz_cvtepi32_epi8(0xffff, bits_as<__m512i>(v)));
#elif defined(__AVX2__)
  const __m256i packed = _mm256_shuffle_epi8(bits_as<__m256i>(v), _mm256_set1_epi32(0x0c080400));
  return bits_as<Quarters>(_mm_cvtsi128_si64(
      _mm_unpacklo_epi32(_mm256_castsi256_si128(packed), _mm256_extracti128_si256(packed, 1))));
#else
  return __builtin_convertvector(v, Quarters);
#endif
}

TUTTI_INLINE bool any_bit(Words v) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(bits_as<__m512i>(v), bits_as<__m512i>(v)) != 0;
#elif defined(__AVX2__)
  return _mm256_testz_si256(bits_as<__m256i>(v), bits_as<__m256i>(v)) == 0;
#else
  return (v[0] | v[1] | v[2] | v[3]) != 0;
#endif
}

// A float with a sign, `Exponent` bits and `Mantissa` bits. Without `Infinite` it has one NaN, and
// uses the rest of its top exponent for numbers.
template <int Exponent, int Mantissa, bool Infinite>
struct SmallFloat {
  static constexpr uint32_t kBias = (1U << (Exponent - 1)) - 1;
  static constexpr int kDropped = 23 - Mantissa;
  static constexpr int kSignShift = 31 - Exponent - Mantissa;
  static constexpr uint32_t kNan = (1U << (Exponent + Mantissa)) - 1;
  // The code that a magnitude too large becomes: infinity, or the largest number.
  static constexpr uint32_t kTop = Infinite ? kNan >> Mantissa << Mantissa : kNan - 1;
  static constexpr uint32_t kRebias = (127 - kBias) << 23;
  static constexpr uint32_t kSmallestNormal = kRebias + (1U << 23);
  // A float whose last place is worth our smallest subnormal: adding it rounds to that place.
  static constexpr uint32_t kRounder = kSmallestNormal + (kDropped << 23);

  static TUTTI_INLINE Floats decode(Words code) {
    const Words magnitude = code & kNan;
    const Floats subnormal = bits_as<Floats>(magnitude + kRounder) - bits_as<float>(kRounder);
    Words bits = magnitude < (1U << Mantissa) ? bits_as<Words>(subnormal)
                                              : (magnitude << kDropped) + kRebias;
    bits = magnitude >= (Infinite ? kTop : kNan) ? bits | 0x7f800000U : bits;
    return bits_as<Floats>(bits | (code << kSignShift & 0x80000000U));
  }

  static TUTTI_INLINE Words encode(Floats value) {
    const Words magnitude = bits_as<Words>(value) & 0x7fffffffU;
    const Words subnormal =
        bits_as<Words>(bits_as<Floats>(magnitude) + bits_as<float>(kRounder)) - kRounder;
    const Words to_even = (magnitude >> kDropped & 1) + ((1U << (kDropped - 1)) - 1);
    Words code =
        magnitude < kSmallestNormal ? subnormal : (magnitude - kRebias + to_even) >> kDropped;
    code = code > kTop ? kTop : code;
    code = magnitude > 0x7f800000U ? kNan : code;
    return code | (bits_as<Words>(value) & 0x80000000U) >> kSignShift;
  }
};

template <class E>
using FormatOf =
    std::conditional_t<E::kType == DataType::f16, SmallFloat<5, 10, true>,
                       std::conditional_t<E::kType == DataType::f8e5m2, SmallFloat<5, 2, true>,
                                          SmallFloat<4, 3, false>>>;

template <class E>
TUTTI_INLINE Vector<typename E::Wide> widen(StoredVector<E> stored) {
  if constexpr (!E::kNarrow) {
    return stored;
  } else if constexpr (E::kType == DataType::bf16) {
    return bits_as<Floats>(extend(stored) << 16);
#if defined(__AVX512F__)
  } else if constexpr (E::kType == DataType::f16) {
    return _mm512_maskz_cvtph_ps(0xffff, bits_as<__m256i>(stored));
#elif defined(__AVX2__)
  } else if constexpr (E::kType == DataType::f16) {
    return _mm256_cvtph_ps(bits_as<__m128i>(stored));
#elif defined(__aarch64__)
  } else if constexpr (E::kType == DataType::f16) {
    return bits_as<Floats>(vcvt_f32_f16(bits_as<float16x4_t>(stored)));
#endif
  } else {
    return FormatOf<E>::decode(extend(stored));
  }
}

// Rounds to nearest, ties to even.
template <class E>
TUTTI_INLINE StoredVector<E> narrow(Vector<typename E::Wide> wide) {
  if constexpr (!E::kNarrow) {
    return wide;
  } else if constexpr (E::kType == DataType::bf16) {
    const auto bits = bits_as<Words>(wide);
    const Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector((bits & 0x7fffffffU) > 0x7f800000U ? 0x7fffU : rounded, Halves);
#if defined(__AVX512F__)
  } else if constexpr (E::kType == DataType::f16) {
    return bits_as<Halves>(_mm512_maskz_cvtps_ph(0xffff, wide, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  } else if constexpr (E::kType == DataType::f16) {
    return bits_as<Halves>(_mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  } else if constexpr (E::kType == DataType::f16) {
    return bits_as<Halves>(vcvt_f16_f32(bits_as<float32x4_t>(wide)));
#endif
  } else {
    return __builtin_convertvector(FormatOf<E>::encode(wide), StoredVector<E>);
  }
}

}  // namespace
}  // namespace tutti
