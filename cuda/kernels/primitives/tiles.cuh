#pragma once

// Divides the bytes of a ReduceCopy among threads. A tile is what one warp moves at once: `Depth`
// rows, each of one pack for every lane. A tile group is one tile for every warp of a block.

#include "cuda/kernels/primitives/hardware.cuh"
#include "cuda/kernels/primitives/reduce_copy.cuh"

namespace tutti::cuda {

inline constexpr unsigned kWarpSize = 32;
inline constexpr unsigned kWholeWarp = ~0U;
inline constexpr unsigned kWarps = kThreads / kWarpSize;
inline constexpr int kCopyDepth = 8;  // The rows in a tile of a copy.

// Iterates over the operations in which this warp has tiles. Each operation starts at the warp
// after the one where the previous operation ends, so a block runs many small ones at once. Lane i
// examines operation i, so a warp spends no time on those in which it has no tile.
class WarpSchedule {
 public:
  // All lanes call it. `lane_op` is the operation with this lane's number, or null past the last.
  __device__ explicit WarpSchedule(const ReduceCopy* lane_op) {
    constexpr unsigned kTile = kWarpSize * kCopyDepth * sizeof(uint4);
    const size_t bytes = lane_op != nullptr ? lane_op->bytes : 0;
    const unsigned tiles = (static_cast<unsigned>(bytes) + kTile - 1) / kTile;
    // A prefix sum: the tiles of all operations up to and including this lane's.
    unsigned tiles_so_far = tiles;
#pragma unroll
    for (unsigned back = 1; back < kWarpSize; back *= 2) {
      const unsigned earlier = __shfl_up_sync(kWholeWarp, tiles_so_far, back);
      if (lane() >= back) tiles_so_far += earlier;
    }
    warp_index_ = (threadIdx.x / kWarpSize - (tiles_so_far - tiles)) % kWarps;
    // kTile holds for an aligned copy by one block. Every warp joins any other operation.
    const bool needs_all_warps =
        bytes > 0 && (!lane_op->is_copy() || lane_op->misalignment != 0 || lane_op->whole_grid);
    pending_ = __ballot_sync(kWholeWarp, needs_all_warps || bytes > warp_index_ * kTile);
  }

  __device__ static unsigned lane() { return threadIdx.x % kWarpSize; }

  __device__ explicit operator bool() const { return pending_ != 0; }
  __device__ void operator++() { pending_ &= pending_ - 1; }
  __device__ int op() const { return __ffs(pending_) - 1; }
  // Which tile of each group this warp takes in the current operation.
  __device__ unsigned warp_index() const { return __shfl_sync(kWholeWarp, warp_index_, op()); }

 private:
  unsigned warp_index_;
  unsigned pending_;  // The operations that this warp has yet to run, as bits.
};

// One thread's packs of a tile: one in each row, from byte `at` on, so that a warp's accesses
// coalesce. Only the first `live` lie within the operation.
//
// The user's buffer gets the streaming hint (`cs`). All other memory is cached in L2 only (`cg`):
// it is written by one rank and read by another, so L1 could not serve it.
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
    jitter();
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
      jitter();
      if (sink == sinks.own)
        for_each([&](int i) { __stcs(to + i * kWarpSize, packs[i]); });
      else
        for_each([&](int i) { __stcg(to + i * kWarpSize, packs[i]); });
    }
  }
};

// Returns thread 0's `value` in all threads of the block.
__device__ __forceinline__ unsigned block_broadcast(unsigned value) {
  __shared__ unsigned shared_value;
  __syncthreads();  // All threads have read the previous value.
  if (threadIdx.x == 0) shared_value = value;
  __syncthreads();
  return shared_value;
}

// Calls `body` with this thread's packs of each of its warp's tiles in bytes [begin, end).
//
// Blocks that take tile groups round-robin drift apart, which scatters their accesses over the
// memory's pages. Claiming groups from `op.tile_counter` keeps the blocks together. Block b starts
// with group b, and claims its next group before it loads this one, which hides the atomic's
// latency. The counter publishes nothing.
template <class Packed, int Depth, class Body>
__device__ __forceinline__ void for_each_tile(const ReduceCopy& op, unsigned warp_index,
                                              size_t begin, size_t end, Body body) {
  constexpr unsigned kRow = kWarpSize * sizeof(Packed);
  constexpr size_t kGroup = kWarps * Depth * kRow;
  const unsigned offset = warp_index * Depth * kRow + threadIdx.x % kWarpSize * sizeof(Packed);
#pragma unroll 1
  for (size_t group = begin + (op.whole_grid ? blockIdx.x : 0) * kGroup; group < end;) {
    // Only the 16-byte loop uses the counter. That loop runs at most once per operation, with one
    // claim per group, so the last claim wraps the counter back to 0.
    const bool claims = sizeof(Packed) == sizeof(uint4) && op.tile_counter != nullptr;
    unsigned claimed = 0;
    if (claims && threadIdx.x == 0)
      claimed = atomicInc(op.tile_counter, (end - begin - 1) / kGroup);
    if (const size_t at = group + offset; at < end) {
      body(Tile<Packed, Depth>{at,
                               static_cast<int>(min(size_t{Depth}, (end - at + kRow - 1) / kRow))});
    }
    if (claims)
      group = begin + (gridDim.x + block_broadcast(claimed)) * kGroup;
    else
      group += (op.whole_grid ? gridDim.x : 1) * kGroup;
  }
}

}  // namespace tutti::cuda
