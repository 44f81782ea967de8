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

  __device__ static Ends user(const std::byte* address) {
    return {nullptr, 0, const_cast<std::byte*>(address), 1, 0};
  }
  __device__ static Ends one(std::byte* const* entry, size_t offset) {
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

struct Move {
  Ends sources;
  Ends sinks;
  size_t bytes;
  const double* factors;  // One for each source, or null.
  bool folds;             // Or else it is a copy, whatever the kernel's reduction.
  bool whole_grid;        // All blocks have this move, and take its tiles in turn,
  uint32_t* deck;         // or else as they draw them from this counter, which ends at 0 again.
};

inline constexpr unsigned kLanes = 32;
inline constexpr unsigned kWarps = kThreads / kLanes;
inline constexpr int kCopyDepth = 8;

// Each warp takes tiles of its own, and the moves of a round start at different warps. So a block
// has many small moves under way at once.
class Turns {
 public:
  // This warp's place in line for `move`.
  __device__ unsigned take(const Move& move) {
    constexpr unsigned kTile = kLanes * kCopyDepth * sizeof(uint4);
    const unsigned turn = turn_;
    turn_ = (turn_ - (static_cast<unsigned>(move.bytes) + kTile - 1) / kTile) % kWarps;
    return turn;
  }

 private:
  unsigned turn_ = threadIdx.x / kLanes;
};

// A thread's `Depth` packs of a tile lie a warp apart. The first `live` are within the move.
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

  __device__ __forceinline__ void load(const Ends& sources, int source,
                                       Packed (&packs)[Depth]) const {
    const auto* from = reinterpret_cast<const Packed*>(sources[source] + at);
    if (source == sources.own)
      for_each([&](int i) { packs[i] = __ldcs(from + i * kLanes); });
    else
      for_each([&](int i) { packs[i] = __ldcg(from + i * kLanes); });
  }

  __device__ __forceinline__ void store(const Ends& sinks, const Packed (&packs)[Depth]) const {
#pragma unroll 1
    for (int sink = 0; sink < sinks.count; ++sink) {
      if (sinks[sink] == nullptr) continue;
      auto* to = reinterpret_cast<Packed*>(sinks[sink] + at);
      if (sink == sinks.own)
        for_each([&](int i) { __stcs(to + i * kLanes, packs[i]); });
      else
        for_each([&](int i) { __stcg(to + i * kLanes, packs[i]); });
    }
  }
};

// Thread 0's `value`, in all threads.
__device__ __forceinline__ unsigned tell_block(unsigned value) {
  __shared__ unsigned told;
  __syncthreads();
  if (threadIdx.x == 0) told = value;
  __syncthreads();
  return told;
}

// A span is one tile for each warp. Blocks that take spans in turn drift apart, which scatters
// their accesses over the memory's pages; drawing keeps them together. A block draws once for each
// span that it does, and before its loads, which hide the wait.
template <class Packed, int Depth, class Body>
__device__ __forceinline__ void for_each_tile(const Move& move, unsigned turn, size_t begin,
                                              size_t end, Body body) {
  constexpr unsigned kRow = kLanes * sizeof(Packed);
  constexpr size_t kSpan = kWarps * Depth * kRow;
  const unsigned own = turn * Depth * kRow + threadIdx.x % kLanes * sizeof(Packed);
#pragma unroll 1
  for (size_t span = begin + (move.whole_grid ? blockIdx.x : 0) * kSpan; span < end;) {
    // A move has one loop of whole packs at most, so that one may have the deck.
    const bool draws = sizeof(Packed) == sizeof(uint4) && move.deck != nullptr;
    unsigned drawn = 0;
    if (draws && threadIdx.x == 0) drawn = atomicInc(move.deck, (end - begin - 1) / kSpan);
    if (const size_t at = span + own; at < end) {
      body(Tile<Packed, Depth>{at,
                               static_cast<int>(min(size_t{Depth}, (end - at + kRow - 1) / kRow))});
    }
    span = draws ? begin + (gridDim.x + tell_block(drawn)) * kSpan
                 : span + (move.whole_grid ? gridDim.x : 1) * kSpan;
  }
}

template <class Packed>
__device__ __forceinline__ void copy_packs(const Move& move, unsigned turn, size_t begin,
                                           size_t end) {
  for_each_tile<Packed, kCopyDepth>(move, turn, begin, end, [&](const auto& tile) {
    Packed packs[kCopyDepth] = {};
    tile.load(move.sources, 0, packs);
    tile.store(move.sinks, packs);
  });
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
        if constexpr (kPair) results[i] = finish<E, Packed>(totals[i], reduction.divisor);
      }
    }
#pragma unroll
    for (int i = 0; i < Depth && !kPair; ++i)
      results[i] = finish<E, Packed>(totals[i], move.folds ? reduction.divisor : 1);
    tile.store(move.sinks, results);
  });
}

template <class E>
using Scalar = std::conditional_t<
    sizeof(typename E::Stored) == 8, unsigned long long,
    std::conditional_t<sizeof(typename E::Stored) == 4, uint32_t,
                       std::conditional_t<sizeof(typename E::Stored) == 2, uint16_t, uint8_t>>>;

// All threads of a block call these, and may leave them at different times.
__device__ __forceinline__ void copy(const Move& move, unsigned turn) {
  if (turn * kLanes * kCopyDepth >= move.bytes && move.deck == nullptr) return;
  const unsigned misalignment = move.sources.misalignment() | move.sinks.misalignment();
  const size_t body = misalignment == 0 ? move.bytes / 16 * 16 : 0;
  copy_packs<uint4>(move, turn, 0, body);
  if (body == move.bytes) return;
  const size_t words = misalignment % 4 == 0 ? move.bytes / 4 * 4 : 0;
  copy_packs<uint32_t>(move, turn, body, words);
  copy_packs<uint8_t>(move, turn, words, move.bytes);
}

__device__ __forceinline__ void run(const Move& move, const Reduction& reduction, Turns& turns) {
  if (move.bytes == 0) return;
  const unsigned turn = turns.take(move);
  if (!move.folds && move.factors == nullptr) return copy(move, turn);
  const size_t body =
      (move.sources.misalignment() | move.sinks.misalignment()) == 0 ? move.bytes / 16 * 16 : 0;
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

}  // namespace tutti::cuda
