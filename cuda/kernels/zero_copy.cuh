#pragma once

// A collective on buffers that the kernel can all reach: each byte is read once and written once.

#include "cuda/kernels/primitives/loops.cuh"
#include "cuda/kernels/primitives/spin_guard.cuh"

namespace tutti::cuda {

// In shared memory. This rank's own entries of `in` and `out` are not used.
struct Buffers {
  std::byte* in[kMaxLocalRanks];
  std::byte* out[kMaxLocalRanks];
  double factors[kMaxLocalRanks];
  ReduceCopy ops[kMaxLocalRanks];
};

struct ZeroCopy {
  const CollArgs& args;
  Buffers& buffers;
  int rank;
  bool scaled;
  uint32_t* tile_counter;  // See ReduceCopy. May be null.
  size_t at =
      0;  // With `chunk_bytes` above 0, the other ranks' buffers hold just that window, packed.
  size_t chunk_bytes = 0;

  // Does the part of the work that falls to `owner`, or with -1 all of it.
  __device__ __forceinline__ void run_for(int owner) const {
    const CollShape& g = args.shape;
    const int ops = g.from == Role::owner ? g.in_parts() : 1;
    const int first = max(owner, 0);
#pragma unroll 1
    for (int part = first; part < (owner < 0 && g.has_parts() ? g.ranks : first + 1); ++part) {
      if (threadIdx.x < ops)
        buffers.ops[threadIdx.x] = plan(part, (part + threadIdx.x) % g.ranks, owner < 0);
      __syncthreads();
      run_all(buffers.ops, ops, args.reduction);
      __syncthreads();
    }
  }

 private:
  // `source` and `target` matter where they own parts.
  __device__ ReduceCopy plan(int source, int target, bool everything) const {
    const CollShape own = shape_of(args);
    const CollShape theirs = chunk_bytes > 0 ? own.chunk(at, chunk_bytes) : own;
    Range range{0, theirs.bytes};
    if (theirs.has_parts()) {
      // A block keeps to one stretch of every part, and rank 0 goes first: so its alltoall, in
      // place, is read before it is written.
      range = range.shard(blockIdx.x, gridDim.x, 128);
      range.size = Range::clip(theirs.length(source, target), range.begin, range.size);
    } else if (!everything) {
      range = range.shard(source, theirs.ranks, 128);
    }
    const auto ends = [&](std::byte* const* table, size_t offset, const std::byte* own_address,
                          Role role, int owner) {
      const int only = role == Role::root ? theirs.root : owner;
      if (role == Role::all)
        return PtrList{table, offset + range.begin,
                       const_cast<std::byte*>(own_address) + range.begin, theirs.ranks, rank};
      return only == rank ? PtrList::user(own_address + range.begin)
                          : PtrList::one(table + only, offset + range.begin);
    };
    const PtrList sources = ends(buffers.in, theirs.in_offset(target),
                                 args.in + own.in_offset(target) + at, theirs.from, source);
    PtrList sinks = ends(buffers.out, theirs.out_offset(source),
                         args.out + own.out_offset(source) + at, theirs.to, target);
    if (!theirs.reduces() && sinks.own_address == sources.own_address) sinks.own_address = nullptr;
    ReduceCopy op(sources, sinks, range.size, scaled ? buffers.factors : nullptr, theirs.reduces());
    if (!theirs.has_parts()) op.share_with_grid(tile_counter);
    return op;
  }
};

}  // namespace tutti::cuda
