#pragma once

// The loops that carry out a move.

#include "cuda/kernels/primitives/elements.cuh"
#include "cuda/kernels/primitives/tiles.cuh"

namespace tutti::cuda {

template <class Packed>
__device__ __forceinline__ void copy_packs(const Move& move, unsigned turn, size_t begin,
                                           size_t end) {
  for_each_tile<Packed, kCopyDepth>(move, turn, begin, end, [&](const auto& tile) {
    Packed packs[kCopyDepth] = {};
    tile.load(move.sources, 0, packs);
    tile.store(move.sinks, packs);
  });
}

template <class E>
using Scalar = std::conditional_t<
    sizeof(typename E::Stored) == 8, unsigned long long,
    std::conditional_t<sizeof(typename E::Stored) == 4, uint32_t,
                       std::conditional_t<sizeof(typename E::Stored) == 2, uint16_t, uint8_t>>>;

// Does a thread's part of a tile again, an element at a time, where an average has overflowed. Out
// of line, so that it takes no registers from the loops.
template <class E>
__device__ __noinline__ void average_again(const Move& move, Reduction reduction, size_t first,
                                           int packs, unsigned pack_bytes) {
  using Bits = Scalar<E>;
#pragma unroll 1
  for (unsigned byte = 0; byte < packs * pack_bytes; byte += sizeof(Bits)) {
    const Tile<Bits, 1> element{first + byte / pack_bytes * kLanes * pack_bytes + byte % pack_bytes,
                                1};
    const Bits result[] = {
        average_finitely<E, Bits>(move.sources.count, reduction, [&](int source) {
          Bits bits[1] = {};
          element.load(move.sources, source, bits);
          return move.factors != nullptr ? rescale<E>(bits[0], move.factors[source]) : bits[0];
        })};
    element.store(move.sinks, result);
  }
}

// Loads `Width` sources before it uses any, to keep the memory system busy. Sums without factors
// are what matters for speed, and `Plain` builds them alone, which leaves registers for more loads.
template <class E, class Packed, int Width, int Depth, bool Plain>
__device__ __forceinline__ void fold_packs(const Move& move, unsigned turn,
                                           const Reduction& reduction, size_t begin, size_t end) {
  constexpr bool kPair = Plain && Width == 2;
  for_each_tile<Packed, Depth>(move, turn, begin, end, [&](const auto& tile) {
    Unpacked<E, Packed> totals[Depth] = {};
    Packed results[Depth];
    bool overflows = false;
    const int count = kPair ? 2 : move.sources.count;
#pragma unroll 1
    for (int first = 0; first < count; first += Width) {
      Packed packs[Width][Depth] = {};
#pragma unroll
      for (int s = 0; s < Width; ++s) {
        if (first + s < count) tile.load(move.sources, first + s, packs[s]);
      }
#pragma unroll
      for (int i = 0; i < Depth; ++i) {
#pragma unroll
        for (int s = 0; s < Width; ++s) {
          if (first + s >= count) break;
          const auto next = widen<E>(!Plain && move.factors != nullptr
                                         ? rescale<E>(packs[s][i], move.factors[first + s])
                                         : packs[s][i]);
          if (s == 0 && first == 0)
            totals[i] = next;
          else
            with_op<E>(Plain ? Op::sum : reduction.op,
                       [&](auto op) { accumulate<E, decltype(op)::kOp>(totals[i], next); });
        }
        if constexpr (kPair) results[i] = finish<E, Packed>(totals[i], reduction, overflows);
      }
    }
#pragma unroll
    for (int i = 0; i < Depth && !kPair; ++i)
      results[i] = finish<E, Packed>(totals[i], move.folds ? reduction : Reduction(), overflows);
    if constexpr (E::kFloat) {
      if (overflows) return average_again<E>(move, reduction, tile.at, tile.live, sizeof(Packed));
    }
    tile.store(move.sinks, results);
  });
}

// Whole warps call these, each with a `turn` of its own. With a deck, all of the block's must.
__device__ __forceinline__ void copy(const Move& move, unsigned turn) {
  const size_t body = move.body();
  copy_packs<uint4>(move, turn, 0, body);
  if (body == move.bytes) return;
  const size_t words = move.misalignment % 4 == 0 ? move.bytes / 4 * 4 : 0;
  copy_packs<uint32_t>(move, turn, body, words);
  copy_packs<uint8_t>(move, turn, words, move.bytes);
}

__device__ __forceinline__ void run(const Move& move, unsigned turn, const Reduction& reduction) {
  if (move.is_copy()) return copy(move, turn);
  const size_t body = move.body();
  with_element(reduction.type, [&](auto element) {
    using E = decltype(element);
    const bool plain = E::kFloat && reduction.op == Op::sum && move.factors == nullptr;
    if (!plain) fold_packs<E, uint4, 2, 1, false>(move, turn, reduction, 0, body);
    if constexpr (E::kFloat) {
      // Narrow floats take more registers once widened.
      constexpr int kDepth = E::kNarrow ? 1 : 2;
      constexpr int kPairDepth = sizeof(typename E::Stored) == 1 ? 2 : 4;
      if (plain && move.sources.count == 2)
        fold_packs<E, uint4, 2, kPairDepth, true>(move, turn, reduction, 0, body);
      else if (plain)
        fold_packs<E, uint4, 4, kDepth, true>(move, turn, reduction, 0, body);
    }
    if (body < move.bytes)
      fold_packs<E, Scalar<E>, 2, 4, false>(move, turn, reduction, body, move.bytes);
  });
}

// All threads of a block call it, and may leave it at different times.
__device__ __forceinline__ void run_all(const Move* moves, int count, const Reduction& reduction) {
#pragma unroll 1
  for (Turns turns(Turns::lane() < count ? moves + Turns::lane() : nullptr); turns; ++turns)
    run(moves[turns.move()], turns.turn(), reduction);
}

}  // namespace tutti::cuda
