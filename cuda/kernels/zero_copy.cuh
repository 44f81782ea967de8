#pragma once

// A collective on buffers that the kernel can all reach: each byte is read once and written once.

#include "cuda/kernels/primitives/loops.cuh"
#include "cuda/kernels/primitives/spin_guard.cuh"

namespace tutti::cuda {

// In shared memory. This rank's own entries of `in` and `out` are not used.
struct Buffers {
  std::byte* in[kMostLocalRanks];
  std::byte* out[kMostLocalRanks];
  double factors[kMostLocalRanks];
  Move moves[kMostLocalRanks];
};

struct InPlace {
  const Task& task;
  Buffers& buffers;
  int rank;
  bool scaled;
  uint32_t* deck;  // See Move. May be null.
  size_t at = 0;   // With `piece` above 0, the other ranks' buffers hold just that window, packed.
  size_t piece = 0;

  // Does the part of the work that falls to `owner`, or with -1 all of it.
  __device__ __forceinline__ void run_for(int owner) const {
    const Geometry& g = task.geometry;
    const int moves = g.from == Party::owner ? g.in_parts() : 1;
    const int first = max(owner, 0);
#pragma unroll 1
    for (int part = first; part < (owner < 0 && g.has_parts() ? g.ranks : first + 1); ++part) {
      if (threadIdx.x < moves)
        buffers.moves[threadIdx.x] = plan(part, (part + threadIdx.x) % g.ranks, owner < 0);
      __syncthreads();
      run_all(buffers.moves, moves, task.reduction);
      __syncthreads();
    }
  }

 private:
  // `source` and `target` matter where they own parts.
  __device__ Move plan(int source, int target, bool everything) const {
    const Geometry own = geometry_of(task);
    const Geometry theirs = piece > 0 ? own.window(at, piece) : own;
    Range range{0, theirs.bytes};
    if (theirs.has_parts()) {
      // A block keeps to one stretch of every part, and rank 0 goes first: so its alltoall, in
      // place, is read before it is written.
      range = range.share(blockIdx.x, gridDim.x, 128);
      range.size = Range::clip(theirs.length(source, target), range.begin, range.size);
    } else if (!everything) {
      range = range.share(source, theirs.ranks, 128);
    }
    const auto ends = [&](std::byte* const* table, size_t offset, const std::byte* own_address,
                          Party party, int owner) {
      const int only = party == Party::root ? theirs.root : owner;
      if (party == Party::all)
        return Ends{table, offset + range.begin, const_cast<std::byte*>(own_address) + range.begin,
                    theirs.ranks, rank};
      return only == rank ? Ends::user(own_address + range.begin)
                          : Ends::one(table + only, offset + range.begin);
    };
    const Ends sources = ends(buffers.in, theirs.in_offset(target),
                              task.in + own.in_offset(target) + at, theirs.from, source);
    Ends sinks = ends(buffers.out, theirs.out_offset(source),
                      task.out + own.out_offset(source) + at, theirs.to, target);
    if (!theirs.reduces() && sinks.own_address == sources.own_address) sinks.own_address = nullptr;
    Move move(sources, sinks, range.size, scaled ? buffers.factors : nullptr, theirs.reduces());
    if (!theirs.has_parts()) move.share_with_grid(deck);
    return move;
  }
};

}  // namespace tutti::cuda
