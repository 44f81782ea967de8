#pragma once

// Large calls on ordinary memory on the `peer` route. Each block has its own stretch of the
// buffers, and passes it through its lanes a piece at a time. A round takes in what arrived in the
// last step, and sends what leaves in the next.
//
// One shot:  sources send a piece to the targets, which fold or copy it.
// Two shots: sources send each rank its share of a piece; that rank folds the share and sends the
//            result to the targets, which copy it. If there are several, it keeps the result in its
//            own lane and they fetch it: that is stored once, and so the scratch stays in cache.

#include "cuda/kernels/primitives/block_sync.cuh"
#include "cuda/kernels/primitives/loops.cuh"

namespace tutti::cuda {

// In shared memory.
struct SimpleState {
  std::byte* from[kMaxLocalRanks];     // This block's lanes here, by source,
  std::byte* to[kMaxLocalRanks];       // and at each target.
  std::byte* kept[kMaxLocalRanks];     // Each rank's lane to itself.
  double factors[kMaxLocalRanks];      // What arrives is already scaled.
  ReduceCopy ops[2 * kMaxLocalRanks];  // The sends come first: they are what the others wait for.
  Range block_range;
  size_t chunk_bytes;
  unsigned last_round;
};

// Plans a round's two moves that concern the rank `distance` places ahead. So each rank starts at
// another, and no link carries everybody's first store.
class SimplePlanner {
 public:
  __device__ SimplePlanner(const CollArgs& args, const Peers& peers, const BlockSync& sync,
                           SimpleState& state, int distance)
      : args_(args),
        g_(shape_of(args)),
        state_(state),
        rank_(peers.rank),
        peer_((rank_ + distance) % g_.ranks),
        arrivals_(sync.simple_offset(sync.step())),
        departures_(sync.simple_offset(sync.step() + 1)),
        take_(state.ops[g_.ranks + distance]),
        send_(state.ops[distance]) {
    take_.bytes = send_.bytes = 0;
  }

  __device__ void one_shot(unsigned round) {
    const auto size = [&](Range range, int source, int target) {
      return g_.is_source(source) && g_.is_target(target)
                 ? Range::clip(g_.length(source, target), range.begin, range.size)
                 : 0;
    };
    const Range next = chunk(round);
    if (g_.to == Role::all && peer_ == rank_)
      send(next.begin, everyone(nullptr), size(next, rank_, rank_));
    if (g_.to != Role::all && peer_ != rank_)
      send(g_.in_offset(peer_) + next.begin, slot_at(peer_), size(next, rank_, peer_));
    if (round == 0) return;

    const Range last = chunk(round - 1);
    std::byte* out = args_.out + g_.out_offset(peer_) + last.begin;
    const size_t own = g_.in_offset(rank_) + last.begin;
    if (peer_ != rank_)
      take(state_.from, out, g_.reduces() ? 0 : size(last, peer_, rank_));
    else if (g_.reduces() || args_.in + own != out)
      combine(own, PtrList::user(out), size(last, rank_, rank_), rank_);
  }

  __device__ void two_shot(unsigned round) {
    const auto shard = [&](unsigned index, int owner) {
      return chunk(index).shard(owner, g_.ranks, 128);
    };
    const bool has_it = !g_.reduces() && rank_ == g_.root;
    const bool fetched = g_.to == Role::all && g_.ranks > 2;
    if (round % 2 == 0 && peer_ != rank_) {
      const Range next = shard(round / 2, peer_);
      if (g_.is_source(rank_)) send(next.begin, slot_at(peer_), next.size);
      if (round == 0 || has_it || !g_.is_target(rank_)) return;
      const Range last = shard(round / 2 - 1, peer_);
      take(fetched ? state_.kept : state_.from, args_.out + last.begin, last.size);
    } else if (round % 2 == 1 && peer_ == rank_) {
      const Range own = shard(round / 2, rank_);
      std::byte* out = has_it ? nullptr : args_.out + own.begin;
      const PtrList sinks = fetched ? PtrList{state_.kept + rank_, departures_, out, 2, 1}
                            : g_.to == Role::all ? everyone(out)
                            : rank_ == g_.root   ? PtrList::user(out)
                                                 : slot_at(g_.root);
      combine(own.begin, sinks, own.size, g_.root);
    }
  }

 private:
  __device__ Range chunk(unsigned index) const {
    return {state_.block_range.begin + index * state_.chunk_bytes,
            Range::clip(state_.block_range.size, index * state_.chunk_bytes, state_.chunk_bytes)};
  }
  __device__ PtrList slot_at(int target) const {
    return PtrList::one(state_.to + target, departures_);
  }
  __device__ PtrList everyone(std::byte* own) const {
    return {state_.to, departures_, own, g_.ranks, rank_};
  }
  __device__ const double* factors() const { return args_.factor != 1 ? state_.factors : nullptr; }

  __device__ void send(size_t offset, const PtrList& sinks, size_t bytes) {
    send_ = {PtrList::user(args_.in + offset), sinks, bytes,
             args_.factor != 1 ? state_.factors + rank_ : nullptr};
  }
  __device__ void take(std::byte* const* lanes, std::byte* out, size_t bytes) {
    take_ = {PtrList::one(lanes + peer_, arrivals_), PtrList::user(out), bytes};
  }
  // Folds all ranks' data, or copies that of `source`. Ours is at `offset` in the input.
  __device__ void combine(size_t offset, const PtrList& sinks, size_t bytes, int source) {
    const PtrList sources =
        g_.reduces() ? PtrList{state_.from, arrivals_, const_cast<std::byte*>(args_.in) + offset,
                               g_.ranks, rank_}
        : source == rank_ ? PtrList::user(args_.in + offset)
                          : PtrList::one(state_.from + source, arrivals_);
    take_ = {sources, sinks, bytes, factors(), g_.reduces()};
  }

  const CollArgs& args_;
  const CollShape g_;
  SimpleState& state_;
  int rank_;
  int peer_;
  size_t arrivals_;
  size_t departures_;
  ReduceCopy& take_;
  ReduceCopy& send_;
};

// Brings the move's part of the user's input to the cache, while the block waits for the others.
__device__ __forceinline__ void prefetch(const ReduceCopy& op) {
#if __CUDA_ARCH__ >= 900
  if (op.bytes < 32 || op.sources.own < 0) return;
  const auto begin = (reinterpret_cast<uintptr_t>(op.sources.own_address) + 15) / 16 * 16;
  const unsigned bytes = (static_cast<unsigned>(op.bytes) - 16) / 16 * 16;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(begin), "r"(bytes));
#endif
}

__device__ __forceinline__ Range range_of_block(const CollArgs& args) {
  return Range{0, args.shape.bytes}.shard(blockIdx.x, gridDim.x, 128);
}

// False if the call is given up.
__device__ __forceinline__ bool run_simple(const CollArgs& args, const Peers& peers, bool two_shot,
                                           BlockSync& sync) {
  __shared__ SimpleState state;
  const int ranks = args.shape.ranks;
  // The second warp plans, while the first waits for the other ranks.
  const unsigned distance = threadIdx.x - 32;
  if (distance < ranks) {
    state.from[distance] = sync.simple_slot(peers.rank, distance);
    state.to[distance] = sync.simple_slot(distance, peers.rank);
    state.kept[distance] = sync.simple_slot(distance, distance);
    state.factors[distance] = distance == peers.rank ? args.factor : 1;
  } else if (threadIdx.x == 0) {
    state.block_range = range_of_block(args);
    state.chunk_bytes = peers.simple_slot_bytes * (two_shot ? ranks : 1);
    state.last_round =
        (state.block_range.size + state.chunk_bytes - 1) / state.chunk_bytes * (two_shot ? 2 : 1);
  }
  const auto plan = [&](unsigned round) {
    if (distance >= ranks) return;
    SimplePlanner planner(args, peers, sync, state, distance);
    two_shot ? planner.two_shot(round) : planner.one_shot(round);
    if (peers.prefetches && round > 0) {
      prefetch(state.ops[distance]);
      prefetch(state.ops[ranks + distance]);
    }
  };
  if (sync.has_given_up()) return false;  // Also the barrier after the set-up.
  plan(0);
  __syncthreads();

  for (unsigned round = 0;; ++round) {
    if (round < state.last_round) sync.begin_step();
    run_all(state.ops, 2 * ranks, args.reduction);
    if (round == state.last_round) return true;
    if (!sync.barrier(true, [&] { plan(round + 1); })) return false;
    if (!args.is_long) pdl_trigger();
  }
}

}  // namespace tutti::cuda
