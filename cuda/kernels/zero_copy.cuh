#pragma once

// A collective on buffers that are all mapped into this process. Data goes straight from inputs to
// outputs, through no slot. The zero_copy and shared_gpu kernels share this code, and each adds its
// own synchronization.

#include "cuda/kernels/primitives/loops.cuh"
#include "cuda/kernels/primitives/spin_guard.cuh"

namespace tutti::cuda {

static_assert(kMaxLocalRanks <= kWarpSize,
              "an alltoall has an operation for each rank, and run_all takes one for each lane");

// One block's state, in shared memory. This rank's buffers are taken from CollArgs, except
// by a broadcast between GPUs, which needs its entry of `out`.
struct ZeroCopyState {
  std::byte* in[kMaxLocalRanks];
  std::byte* out[kMaxLocalRanks];
  double factors[kMaxLocalRanks];
  ReduceCopy ops[kMaxLocalRanks];
};

struct ZeroCopy {
  static constexpr int kAllRanks = -1;

  const CollArgs& args;
  ZeroCopyState& state;
  int rank;
  bool scaled;             // Some rank's factor is not 1.
  uint32_t* tile_counter;  // See ReduceCopy. May be null.
  // As in SharedGpuStep.
  size_t at = 0;
  size_t chunk_bytes = 0;
  bool on_one_gpu = true;

  // Does the work of rank `owner`, or with kAllRanks that of every rank. A rank's work is:
  //   allreduce, reduce, broadcast:  its shard of the buffer;
  //   reduce-scatter, scatter:       pulling its part from the sources;
  //   allgather, gather, alltoall:   pushing its input to the targets.
  // All threads of the block call it.
  __device__ __forceinline__ void run_for(int owner) const {
    const CollShape& shape = args.shape;
    const int ops = shape.from == Role::owner ? shape.in_parts() : 1;
    const int first = max(owner, 0);
#pragma unroll 1
    for (int part = first; part < (owner < 0 && shape.has_parts() ? shape.ranks : first + 1);
         ++part) {
      if (threadIdx.x < ops)
        state.ops[threadIdx.x] = plan(part, (part + threadIdx.x) % shape.ranks, owner < 0);
      __syncthreads();  // Publishes the operations to the block.
      run_all(state.ops, ops, args.reduction);
      __syncthreads();  // The operations have run, and may be overwritten.
    }
  }

 private:
  // `source` and `target` select the part. Without parts, `source` selects the shard, unless this
  // kernel works for `all_ranks` and so takes the whole buffer.
  __device__ ReduceCopy plan(int source, int target, bool all_ranks) const {
    const CollShape own = shape_of(args);
    const CollShape theirs = chunk_bytes > 0 ? own.chunk(at, chunk_bytes) : own;
    Range range{0, theirs.bytes};
    if (theirs.has_parts()) {
      // A block has the same range of every part, and runs rank 0's pushes first. In an alltoall in
      // place on `shared-gpu`, it thus reads rank 0's buffer before it overwrites those bytes.
      range = range.shard(blockIdx.x, gridDim.x, kGpuCacheLine);
      range.size = Range::clip(theirs.length(source, target), range.begin, range.size);
    } else if (!all_ranks) {
      range = ShardOwners::of(theirs, on_one_gpu).shard(range, source);
    }
    // The buffers of the ranks in `role`: all ranks, the root, or `owner`.
    const auto buffers_of = [&](std::byte* const* table, size_t offset,
                                const std::byte* own_address, Role role, int owner) {
      const int only = role == Role::root ? theirs.root : owner;
      if (role == Role::all)
        return PtrList{table, offset + range.begin,
                       const_cast<std::byte*>(own_address) + range.begin, theirs.ranks, rank};
      if (only == rank) return PtrList::user(own_address + range.begin);
      return PtrList::one(table + only, offset + range.begin);
    };
    const PtrList sources = buffers_of(state.in, theirs.in_offset(target),
                                       args.in + own.in_offset(target) + at, theirs.from, source);
    PtrList sinks = buffers_of(state.out, theirs.out_offset(source),
                               args.out + own.out_offset(source) + at, theirs.to, target);
    // In place, this rank's own data needs no copy.
    if (!theirs.reduces() && sinks.own_address == sources.own_address) sinks.own_address = nullptr;
    // Nor does the root's, which would cross its link again.
    if (!on_one_gpu && theirs.is_broadcast())
      sinks = {sinks.table, sinks.offset, nullptr, sinks.count, theirs.root};
    ReduceCopy op(sources, sinks, range.size, scaled ? state.factors : nullptr, theirs.reduces());
    if (!theirs.has_parts()) op.share_with_grid(tile_counter);
    return op;
  }
};

}  // namespace tutti::cuda
