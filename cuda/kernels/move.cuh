#pragma once

// The one primitive of the kernels: a block reads some sources, folds them left to right, and
// stores the result in some sinks. With one source that is a copy.
//
// A few threads plan moves into shared memory, and each kernel runs them from one place. That
// keeps the planning out of the loops' registers, and the loops' code to one copy.

#include "cuda/kernels/elements.cuh"
#include "cuda/kernels/kernels.h"

namespace tutti::cuda {

// `count` addresses: `table[i] + offset`, but `own_address` for number `own`. That one is the
// user's buffer, which is used once and so kept out of the cache. As a sink it may be null.
struct Ends {
  std::byte* const* table;
  size_t offset;
  std::byte* own_address;
  int count;
  int own;

  __device__ static Ends user(const std::byte* address) { return {nullptr, 0, const_cast<std::byte*>(address), 1, 0}; }
  __device__ static Ends one(std::byte* const* entry, size_t offset) { return {entry, offset, nullptr, 1, -1}; }

  __device__ std::byte* operator[](int i) const { return i == own ? own_address : table[i] + offset; }
  __device__ unsigned misalignment() const {
    unsigned bits = 0;
    for (int i = 0; i < count; ++i) bits |= static_cast<unsigned>(reinterpret_cast<uintptr_t>((*this)[i]));
    return bits % 16;
  }
};

struct Move {
  Ends sources;
  Ends sinks;
  size_t bytes;
  const double* factors;  // One for each source, or null.
  bool folds;             // Or else it is a copy, whatever the kernel's reduction.
  bool whole_grid;        // All blocks have this move, and take its tiles in turn.
};

// A thread's `Depth` packs of a tile lie a block apart. The first `live` are within the move.
template <class Packed, int Depth>
struct Tile {
  size_t at;
  int live;

  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < Depth; ++i) {
      if (i < live) visit(i);
    }
  }

  __device__ __forceinline__ void load(const Ends& sources, int source, Packed (&packs)[Depth]) const {
    const auto* from = reinterpret_cast<const Packed*>(sources[source] + at);
    if (source == sources.own) for_each([&](int i) { packs[i] = __ldcs(from + i * kThreads); });
    else for_each([&](int i) { packs[i] = __ldcg(from + i * kThreads); });
  }

  __device__ __forceinline__ void store(const Ends& sinks, const Packed (&packs)[Depth]) const {
#pragma unroll 1
    for (int sink = 0; sink < sinks.count; ++sink) {
      if (sinks[sink] == nullptr) continue;
      auto* to = reinterpret_cast<Packed*>(sinks[sink] + at);
      if (sink == sinks.own) for_each([&](int i) { __stcs(to + i * kThreads, packs[i]); });
      else for_each([&](int i) { __stcg(to + i * kThreads, packs[i]); });
    }
  }
};

template <class Packed, int Depth, class Body>
__device__ __forceinline__ void for_each_tile(const Move& move, size_t begin, size_t end, Body body) {
  constexpr size_t kRow = kThreads * sizeof(Packed);
  const size_t first = begin + (move.whole_grid ? blockIdx.x * Depth * kRow : 0) + threadIdx.x * sizeof(Packed);
#pragma unroll 1
  for (size_t at = first; at < end; at += (move.whole_grid ? gridDim.x : 1) * Depth * kRow) {
    body(Tile<Packed, Depth>{at, static_cast<int>(min(size_t{Depth}, (end - at + kRow - 1) / kRow))});
  }
}

template <class Packed>
__device__ __forceinline__ void copy_packs(const Move& move, size_t begin, size_t end) {
  constexpr int kDepth = 8;
  for_each_tile<Packed, kDepth>(move, begin, end, [&](const auto& tile) {
    Packed packs[kDepth] = {};
    tile.load(move.sources, 0, packs);
    tile.store(move.sinks, packs);
  });
}

// Loads `Width` sources before it uses any, to keep the memory system busy. Sums without factors
// are what matters for speed, and `Plain` builds them alone, which leaves registers for more loads.
template <class E, class Packed, int Width, int Depth, bool Plain>
__device__ __forceinline__ void fold_packs(const Move& move, const Reduction& reduction, size_t begin, size_t end) {
  constexpr bool kPair = Plain && Width == 2;
  for_each_tile<Packed, Depth>(move, begin, end, [&](const auto& tile) {
    Unpacked<E, Packed> totals[Depth] = {};
    Packed results[Depth];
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
          const auto next = widen<E>(!Plain && move.factors != nullptr ? rescale<E>(packs[s][i], move.factors[first + s]) : packs[s][i]);
          if (s == 0 && first == 0) totals[i] = next;
          else with_op<E>(Plain ? Op::sum : reduction.op, [&](auto op) { accumulate<E, decltype(op)::kOp>(totals[i], next); });
        }
        if constexpr (kPair) results[i] = finish<E, Packed>(totals[i], reduction.divisor);
      }
    }
#pragma unroll
    for (int i = 0; i < Depth && !kPair; ++i) results[i] = finish<E, Packed>(totals[i], move.folds ? reduction.divisor : 1);
    tile.store(move.sinks, results);
  });
}

template <class E>
using Scalar = std::conditional_t<sizeof(typename E::Stored) == 8, unsigned long long,
               std::conditional_t<sizeof(typename E::Stored) == 4, uint32_t,
               std::conditional_t<sizeof(typename E::Stored) == 2, uint16_t, uint8_t>>>;

// All threads of a block call these. They do not synchronise them.
__device__ __forceinline__ void copy(const Move& move) {
  const unsigned misalignment = move.sources.misalignment() | move.sinks.misalignment();
  const size_t body = misalignment == 0 ? move.bytes / 16 * 16 : 0;
  const size_t words = misalignment % 4 == 0 ? move.bytes / 4 * 4 : 0;
  copy_packs<uint4>(move, 0, body);
  copy_packs<uint32_t>(move, body, words);
  copy_packs<uint8_t>(move, words, move.bytes);
}

__device__ __forceinline__ void run(const Move& move, const Reduction& reduction) {
  if (move.bytes == 0) return;
  if (!move.folds && move.factors == nullptr) return copy(move);
  const size_t body = (move.sources.misalignment() | move.sinks.misalignment()) == 0 ? move.bytes / 16 * 16 : 0;
  with_element(reduction.type, [&](auto element) {
    using E = decltype(element);
    const bool plain = E::kFloat && reduction.op == Op::sum && move.factors == nullptr;
    if (!plain) fold_packs<E, uint4, 2, 1, false>(move, reduction, 0, body);
    if constexpr (E::kFloat) {
      // Narrow floats take more registers once widened.
      constexpr int kDepth = E::kNarrow ? 1 : 2;
      if (plain && move.sources.count == 2) fold_packs<E, uint4, 2, 2 * kDepth, true>(move, reduction, 0, body);
      else if (plain) fold_packs<E, uint4, 4, kDepth, true>(move, reduction, 0, body);
    }
    fold_packs<E, Scalar<E>, 2, 4, false>(move, reduction, body, move.bytes);
  });
}

}  // namespace tutti::cuda
