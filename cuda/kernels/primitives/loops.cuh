#pragma once

// The loops that run a ReduceCopy. Kernels call `copy`, `run` or `run_all`.

#include "cuda/kernels/primitives/elements.cuh"
#include "cuda/kernels/primitives/tiles.cuh"

namespace tutti::cuda {

// Narrow packs go deeper, so that a misaligned buffer has about as many bytes in flight.
inline constexpr int kNarrowCopyDepth = 32;

template <class Packed, int Depth>
__device__ __forceinline__ void copy_packs(const ReduceCopy& op, unsigned warp_index, size_t begin,
                                           size_t end) {
  for_each_tile<Packed, Depth>(op, warp_index, begin, end, [&](const auto& tile) {
    Packed packs[Depth] = {};
    tile.load(op.sources, 0, packs);
    tile.store(op.sinks, packs);
  });
}

// A pack of one element, for bytes that cannot go 16 at a time.
template <class E>
using Scalar = std::conditional_t<
    sizeof(typename E::Stored) == 8, unsigned long long,
    std::conditional_t<sizeof(typename E::Stored) == 4, uint32_t,
                       std::conditional_t<sizeof(typename E::Stored) == 2, uint16_t, uint8_t>>>;

// Redoes a thread's `packs` packs of a tile, an element at a time, after an average has overflowed.
// Not inlined, so that this rare case takes no registers from the loops.
template <class E>
__device__ __noinline__ void average_again(const ReduceCopy& op, Reduction reduction, size_t first,
                                           int packs, unsigned pack_bytes) {
  using Bits = Scalar<E>;
#pragma unroll 1
  for (unsigned byte = 0; byte < packs * pack_bytes; byte += sizeof(Bits)) {
    const Tile<Bits, 1> element{
        first + byte / pack_bytes * kWarpSize * pack_bytes + byte % pack_bytes, 1};
    const Bits result[] = {average_finitely<E, Bits>(op.sources.count, reduction, [&](int source) {
      Bits bits[1] = {};
      element.load(op.sources, source, bits);
      return op.factors != nullptr ? rescale<E>(bits[0], op.factors[source]) : bits[0];
    })};
    element.store(op.sinks, result);
  }
}

// Reduces bytes [begin, end). A thread loads `Depth` packs from each of `Width` sources before it
// uses any, to keep the memory system busy. `Plain` compiles only the common case, a float sum
// without factors, which leaves registers for more loads.
template <class E, class Packed, int Width, int Depth, bool Plain>
__device__ __forceinline__ void reduce_packs(const ReduceCopy& op, unsigned warp_index,
                                             const Reduction& reduction, size_t begin, size_t end) {
  constexpr bool kPair = Plain && Width == 2;  // There are exactly two sources.
  for_each_tile<Packed, Depth>(op, warp_index, begin, end, [&](const auto& tile) {
    Unpacked<E, Packed> totals[Depth] = {};
    Packed results[Depth];
    bool overflows = false;
    const int count = kPair ? 2 : op.sources.count;
#pragma unroll 1
    for (int first = 0; first < count; first += Width) {
      Packed packs[Width][Depth] = {};
#pragma unroll
      for (int s = 0; s < Width; ++s) {
        if (first + s < count) tile.load(op.sources, first + s, packs[s]);
      }
#pragma unroll
      for (int i = 0; i < Depth; ++i) {
#pragma unroll
        for (int s = 0; s < Width; ++s) {
          if (first + s >= count) break;
          const auto next = widen<E>(!Plain && op.factors != nullptr
                                         ? rescale<E>(packs[s][i], op.factors[first + s])
                                         : packs[s][i]);
          if (s == 0 && first == 0)
            totals[i] = next;
          else
            with_op<E>(Plain ? Op::sum : reduction.op,
                       [&](auto tag) { accumulate<E, decltype(tag)::kOp>(totals[i], next); });
        }
        if constexpr (kPair) results[i] = finish<E, Packed>(totals[i], reduction, overflows);
      }
    }
#pragma unroll
    for (int i = 0; i < Depth && !kPair; ++i)
      results[i] = finish<E, Packed>(totals[i], op.reduces ? reduction : Reduction(), overflows);
    if constexpr (E::kFloat) {
      if (overflows) return average_again<E>(op, reduction, tile.at, tile.live, sizeof(Packed));
    }
    tile.store(op.sinks, results);
  });
}

// These two are for misaligned buffers. Inlined, their many loads would make every loop spill.
template <class Packed>
__device__ __noinline__ void copy_misaligned(const ReduceCopy& op, unsigned warp_index,
                                             size_t end) {
  copy_packs<Packed, kNarrowCopyDepth>(op, warp_index, 0, end);
}
template <class E>
__device__ __noinline__ void sum_misaligned(const ReduceCopy& op, unsigned warp_index,
                                            Reduction reduction) {
  if (op.sources.count == 2)
    reduce_packs<E, Scalar<E>, 2, 16, true>(op, warp_index, reduction, 0, op.bytes);
  else
    reduce_packs<E, Scalar<E>, 4, 6, true>(op, warp_index, reduction, 0, op.bytes);
}

// A plain sum of the bytes that can go 16 at a time.
template <class E>
__device__ __forceinline__ void sum_body(const ReduceCopy& op, unsigned warp_index,
                                         const Reduction& reduction, size_t body) {
  // Narrow floats take more registers once widened.
  constexpr int kDepth = E::kNarrow ? 1 : 2;
  constexpr int kPairDepth = sizeof(typename E::Stored) == 1 ? 2 : 4;
  if (op.sources.count == 2)
    reduce_packs<E, uint4, 2, kPairDepth, true>(op, warp_index, reduction, 0, body);
  else
    reduce_packs<E, uint4, 4, kDepth, true>(op, warp_index, reduction, 0, body);
}

// `copy` and `run` do one warp's tiles of `op`. All lanes of the warp call them, and each warp of
// the block has a different `warp_index`. If `op` has a tile counter, all warps must call them,
// since claiming tiles synchronizes the block.
//
// Copies 16, 4 or 2 bytes at a time, as alignment allows, and the rest byte by byte.
__device__ __forceinline__ void copy(const ReduceCopy& op, unsigned warp_index) {
  const size_t body = op.body();
  copy_packs<uint4, kCopyDepth>(op, warp_index, 0, body);
  if (body == op.bytes) return;
  size_t end = body;
  if (op.misalignment != 0 && op.misalignment % 4 == 0)
    copy_misaligned<uint32_t>(op, warp_index, end = op.bytes / 4 * 4);
  else if (op.misalignment != 0 && op.misalignment % 2 == 0)
    copy_misaligned<uint16_t>(op, warp_index, end = op.bytes / 2 * 2);
  copy_packs<uint8_t, kCopyDepth>(op, warp_index, end, op.bytes);
}

// Copies or reduces. Here the run-time type picks the loop.
__device__ __forceinline__ void run(const ReduceCopy& op, unsigned warp_index,
                                    const Reduction& reduction) {
  if (op.is_copy()) return copy(op, warp_index);
  const size_t body = op.body();
  with_element(reduction.type, [&](auto element) {
    using E = decltype(element);
    const bool plain = E::kFloat && reduction.op == Op::sum && op.factors == nullptr;
    if (!plain) reduce_packs<E, uint4, 2, 1, false>(op, warp_index, reduction, 0, body);
    if constexpr (E::kFloat) {
      if (plain) sum_body<E>(op, warp_index, reduction, body);
    }
    if constexpr (E::kFloat && (sizeof(Scalar<E>) == 2 || sizeof(Scalar<E>) == 4)) {
      if (plain && op.misalignment != 0) return sum_misaligned<E>(op, warp_index, reduction);
    }
    if (body < op.bytes)
      reduce_packs<E, Scalar<E>, 2, 4, false>(op, warp_index, reduction, body, op.bytes);
  });
}

// As `run`, for the calls that `is_lean` admits.
__device__ __forceinline__ void run_lean(const ReduceCopy& op, unsigned warp_index, DataType type) {
  if (!op.reduces) return copy_packs<uint4, kCopyDepth>(op, warp_index, 0, op.bytes);
  with_model_float(type, [&](auto element) {
    sum_body<decltype(element)>(op, warp_index, Reduction(), op.bytes);
  });
}

// Runs `count` operations, at most kWarpSize, in no fixed order. All threads of a block call it.
// It ends with no barrier, so a warp may return while others are still at work.
template <bool Lean = false>
__device__ __forceinline__ void run_all(const ReduceCopy* ops, int count,
                                        const Reduction& reduction) {
#pragma unroll 1
  for (WarpSchedule schedule(WarpSchedule::lane() < count ? ops + WarpSchedule::lane() : nullptr);
       schedule; ++schedule) {
    if constexpr (Lean)
      run_lean(ops[schedule.op()], schedule.warp_index(), reduction.type);
    else
      run(ops[schedule.op()], schedule.warp_index(), reduction);
  }
}

}  // namespace tutti::cuda
