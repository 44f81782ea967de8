#pragma once

// Which thread has which bytes of a move.

#include "cuda/kernels/primitives/reduce_copy.cuh"

namespace tutti::cuda {

inline constexpr unsigned kWarpSize = 32;
inline constexpr unsigned kWholeWarp = ~0U;
inline constexpr unsigned kWarps = kThreads / kWarpSize;
inline constexpr int kCopyDepth = 8;

// Each warp takes tiles of its own, and the moves of a round start at different warps. So a block
// has many small moves under way at once. Each lane looks at one move, so that a warp spends no
// time on those that it has no part in.
class WarpSchedule {
 public:
  // `look` is the move with this lane's number, or null past the last.
  __device__ explicit WarpSchedule(const ReduceCopy* look) {
    constexpr unsigned kTile = kWarpSize * kCopyDepth * sizeof(uint4);
    const size_t bytes = look != nullptr ? look->bytes : 0;
    const unsigned tiles = (static_cast<unsigned>(bytes) + kTile - 1) / kTile;
    unsigned through = tiles;
#pragma unroll
    for (unsigned back = 1; back < kWarpSize; back *= 2) {
      const unsigned earlier = __shfl_up_sync(kWholeWarp, through, back);
      if (lane() >= back) through += earlier;
    }
    warp_index_ = (threadIdx.x / kWarpSize - (through - tiles)) % kWarps;
    const bool has_other_tiles =
        bytes > 0 && (!look->is_copy() || look->misalignment != 0 || look->whole_grid);
    open_ = __ballot_sync(kWholeWarp, has_other_tiles || bytes > warp_index_ * kTile);
  }

  __device__ static unsigned lane() { return threadIdx.x % kWarpSize; }

  __device__ explicit operator bool() const { return open_ != 0; }
  __device__ void operator++() { open_ &= open_ - 1; }
  __device__ int op() const { return __ffs(open_) - 1; }
  // This warp's place in line for that move.
  __device__ unsigned warp_index() const { return __shfl_sync(kWholeWarp, warp_index_, op()); }

 private:
  unsigned warp_index_;
  unsigned open_;  // The moves that this warp has yet to do, as bits.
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

  __device__ __forceinline__ void load(const PtrList& sources, int source,
                                       Packed (&packs)[Depth]) const {
    const auto* from = reinterpret_cast<const Packed*>(sources[source] + at);
    if (source == sources.own)
      for_each([&](int i) { packs[i] = __ldcs(from + i * kWarpSize); });
    else
      for_each([&](int i) { packs[i] = __ldcg(from + i * kWarpSize); });
  }

  __device__ __forceinline__ void store(const PtrList& sinks, const Packed (&packs)[Depth]) const {
#pragma unroll 1
    for (int sink = 0; sink < sinks.count; ++sink) {
      if (sinks[sink] == nullptr) continue;
      auto* to = reinterpret_cast<Packed*>(sinks[sink] + at);
      if (sink == sinks.own)
        for_each([&](int i) { __stcs(to + i * kWarpSize, packs[i]); });
      else
        for_each([&](int i) { __stcg(to + i * kWarpSize, packs[i]); });
    }
  }
};

// Thread 0's `value`, in all threads.
__device__ __forceinline__ unsigned block_broadcast(unsigned value) {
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
__device__ __forceinline__ void for_each_tile(const ReduceCopy& op, unsigned warp_index,
                                              size_t begin, size_t end, Body body) {
  constexpr unsigned kRow = kWarpSize * sizeof(Packed);
  constexpr size_t kSpan = kWarps * Depth * kRow;
  const unsigned own = warp_index * Depth * kRow + threadIdx.x % kWarpSize * sizeof(Packed);
#pragma unroll 1
  for (size_t span = begin + (op.whole_grid ? blockIdx.x : 0) * kSpan; span < end;) {
    // A move has one loop of whole packs at most, so that one may have the deck.
    const bool claims = sizeof(Packed) == sizeof(uint4) && op.tile_counter != nullptr;
    unsigned claimed = 0;
    if (claims && threadIdx.x == 0) claimed = atomicInc(op.tile_counter, (end - begin - 1) / kSpan);
    if (const size_t at = span + own; at < end) {
      body(Tile<Packed, Depth>{at,
                               static_cast<int>(min(size_t{Depth}, (end - at + kRow - 1) / kRow))});
    }
    span = claims ? begin + (gridDim.x + block_broadcast(claimed)) * kSpan
                  : span + (op.whole_grid ? gridDim.x : 1) * kSpan;
  }
}

}  // namespace tutti::cuda
