// The host reduction loops. The build compiles this file once per instruction set, and names the
// entry point in TUTTI_FOLD.

#include <cstring>

#include "core/reduce.h"
#include "core/vectors.h"

namespace tutti {
namespace {

// Moves the first `bytes` of a vector, where a buffer ends inside one.
template <class V>
TUTTI_INLINE V load_part(const std::byte* from, size_t bytes) {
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
TUTTI_INLINE void store_part(std::byte* to, V vector, size_t bytes) {
#ifdef __AVX512BW__
  __m512i whole{};
  std::memcpy(&whole, &vector, sizeof vector);
  _mm512_mask_storeu_epi8(to, (1ULL << bytes) - 1, whole);
#else
  std::memcpy(to, &vector, bytes);
#endif
}

// Folds `Width` vectors at byte offset `at`, in registers. With `Partial`, `bytes` of one vector.
template <class E, Op O, int Width, bool Partial>
TUTTI_INLINE void fold_vectors(const Fold& fold, size_t at, size_t bytes = 0) {
  using Stored = StoredVector<E>;
  using Wide = Vector<typename E::Wide>;
  using Operands = Vector<Operand<typename E::Wide, O>>;
  const auto load = [&](size_t source, int i) __attribute__((always_inline)) {
    const std::byte* from = fold.sources[source] + at + i * sizeof(Stored);
    Stored stored;
    if constexpr (Partial)
      stored = load_part<Stored>(from, bytes);
    else
      std::memcpy(&stored, from, sizeof stored);
    return bits_as<Operands>(widen<E>(stored));
  };

  Operands total[Width];
  for (int i = 0; i < Width; ++i) total[i] = load(0, i);
  for (size_t source = 1; source < fold.source_count; ++source) {
    for (int i = 0; i < Width; ++i) total[i] = combine<O>(total[i], load(source, i));
  }

  Stored result[Width];
  for (int i = 0; i < Width; ++i) {
    auto wide = bits_as<Wide>(total[i]);
    if (O == Op::sum && fold.reduction.divisor != 1) {
      if constexpr (E::kFloat) {
        wide /= static_cast<typename E::Wide>(fold.reduction.divisor);
      } else {
#pragma GCC unroll 1
        for (size_t lane = 0; lane < kLanes<E>; ++lane) {
          wide[lane] = divide<typename E::Wide>(wide[lane], fold.reduction.divisor);
        }
      }
    }
    if constexpr (O == Op::product && E::kFloat) wide *= static_cast<typename E::Wide>(fold.factor);
    result[i] = narrow<E>(wide);
  }
  for (size_t sink = 0; sink < fold.sink_count; ++sink) {
    for (int i = 0; i < Width; ++i) {
      std::byte* to = fold.sinks[sink] + at + i * sizeof(Stored);
      if constexpr (Partial)
        store_part(to, result[i], bytes);
      else
        std::memcpy(to, &result[i], sizeof(Stored));
    }
  }
}

// Takes `fold` by value, so that no store can alias it.
template <class E, Op O>
__attribute__((noinline)) void fold_all(const Fold fold) {
  constexpr size_t kStep = sizeof(StoredVector<E>);
  const size_t bytes = fold.count * sizeof(typename E::Stored);
  size_t at = 0;
  for (; at + 4 * kStep <= bytes; at += 4 * kStep) fold_vectors<E, O, 4, false>(fold, at);
  for (; at + kStep <= bytes; at += kStep) fold_vectors<E, O, 1, false>(fold, at);
  if (at < bytes) fold_vectors<E, O, 1, true>(fold, at, bytes - at);
}

}  // namespace

void TUTTI_FOLD(const Fold& fold) {
  with_element(fold.reduction.type, [&]<class E>(E) {
    with_op<E>(fold.reduction.op, [&]<class O>(O) { fold_all<E, O::kOp>(fold); });
  });
}

}  // namespace tutti
