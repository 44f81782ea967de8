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
struct BulkState {
  std::byte* from[kMostLocalRanks];  // This block's lanes here, by source,
  std::byte* to[kMostLocalRanks];    // and at each target.
  std::byte* kept[kMostLocalRanks];  // Each rank's lane to itself.
  double factors[kMostLocalRanks];   // What arrives is already scaled.
  Move moves[2 * kMostLocalRanks];   // The sends come first: they are what the others wait for.
  Range stretch;
  size_t piece;
  unsigned last_round;
};

// Plans a round's two moves that concern the rank `distance` places ahead. So each rank starts at
// another, and no link carries everybody's first store.
class BulkPlanner {
 public:
  __device__ BulkPlanner(const Task& task, const Peers& peers, const Link& link, BulkState& state,
                         int distance)
      : task_(task),
        g_(geometry_of(task)),
        state_(state),
        rank_(peers.rank),
        peer_((rank_ + distance) % g_.ranks),
        arrivals_(link.bulk_offset(link.step())),
        departures_(link.bulk_offset(link.step() + 1)),
        take_(state.moves[g_.ranks + distance]),
        send_(state.moves[distance]) {
    take_.bytes = send_.bytes = 0;
  }

  __device__ void one_shot(unsigned round) {
    const auto size = [&](Range range, int source, int target) {
      return g_.is_source(source) && g_.is_target(target)
                 ? Range::clip(g_.length(source, target), range.begin, range.size)
                 : 0;
    };
    const Range next = piece(round);
    if (g_.to == Party::all && peer_ == rank_)
      send(next.begin, everyone(nullptr), size(next, rank_, rank_));
    if (g_.to != Party::all && peer_ != rank_)
      send(g_.in_offset(peer_) + next.begin, lane_to(peer_), size(next, rank_, peer_));
    if (round == 0) return;

    const Range last = piece(round - 1);
    std::byte* out = task_.out + g_.out_offset(peer_) + last.begin;
    const size_t own = g_.in_offset(rank_) + last.begin;
    if (peer_ != rank_)
      take(state_.from, out, g_.reduces() ? 0 : size(last, peer_, rank_));
    else if (g_.reduces() || task_.in + own != out)
      combine(own, Ends::user(out), size(last, rank_, rank_), rank_);
  }

  __device__ void two_shot(unsigned round) {
    const auto share = [&](unsigned index, int owner) {
      return piece(index).share(owner, g_.ranks, 128);
    };
    const bool has_it = !g_.reduces() && rank_ == g_.root;
    const bool fetched = g_.to == Party::all && g_.ranks > 2;
    if (round % 2 == 0 && peer_ != rank_) {
      const Range next = share(round / 2, peer_);
      if (g_.is_source(rank_)) send(next.begin, lane_to(peer_), next.size);
      if (round == 0 || has_it || !g_.is_target(rank_)) return;
      const Range last = share(round / 2 - 1, peer_);
      take(fetched ? state_.kept : state_.from, task_.out + last.begin, last.size);
    } else if (round % 2 == 1 && peer_ == rank_) {
      const Range own = share(round / 2, rank_);
      std::byte* out = has_it ? nullptr : task_.out + own.begin;
      const Ends sinks = fetched               ? Ends{state_.kept + rank_, departures_, out, 2, 1}
                         : g_.to == Party::all ? everyone(out)
                         : rank_ == g_.root    ? Ends::user(out)
                                               : lane_to(g_.root);
      combine(own.begin, sinks, own.size, g_.root);
    }
  }

 private:
  __device__ Range piece(unsigned index) const {
    return {state_.stretch.begin + index * state_.piece,
            Range::clip(state_.stretch.size, index * state_.piece, state_.piece)};
  }
  __device__ Ends lane_to(int target) const { return Ends::one(state_.to + target, departures_); }
  __device__ Ends everyone(std::byte* own) const {
    return {state_.to, departures_, own, g_.ranks, rank_};
  }
  __device__ const double* factors() const { return task_.factor != 1 ? state_.factors : nullptr; }

  __device__ void send(size_t offset, const Ends& sinks, size_t bytes) {
    send_ = {Ends::user(task_.in + offset), sinks, bytes,
             task_.factor != 1 ? state_.factors + rank_ : nullptr};
  }
  __device__ void take(std::byte* const* lanes, std::byte* out, size_t bytes) {
    take_ = {Ends::one(lanes + peer_, arrivals_), Ends::user(out), bytes};
  }
  // Folds all ranks' data, or copies that of `source`. Ours is at `offset` in the input.
  __device__ void combine(size_t offset, const Ends& sinks, size_t bytes, int source) {
    const Ends sources = g_.reduces()
                             ? Ends{state_.from, arrivals_,
                                    const_cast<std::byte*>(task_.in) + offset, g_.ranks, rank_}
                         : source == rank_ ? Ends::user(task_.in + offset)
                                           : Ends::one(state_.from + source, arrivals_);
    take_ = {sources, sinks, bytes, factors(), g_.reduces()};
  }

  const Task& task_;
  const Geometry g_;
  BulkState& state_;
  int rank_;
  int peer_;
  size_t arrivals_;
  size_t departures_;
  Move& take_;
  Move& send_;
};

// Brings the move's part of the user's input to the cache, while the block waits for the others.
__device__ __forceinline__ void prefetch(const Move& move) {
#if __CUDA_ARCH__ >= 900
  if (move.bytes < 32 || move.sources.own < 0) return;
  const auto begin = (reinterpret_cast<uintptr_t>(move.sources.own_address) + 15) / 16 * 16;
  const unsigned bytes = (static_cast<unsigned>(move.bytes) - 16) / 16 * 16;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(begin), "r"(bytes));
#endif
}

__device__ __forceinline__ Range stretch_of_block(const Task& task) {
  return Range{0, task.geometry.bytes}.share(blockIdx.x, gridDim.x, 128);
}

// False if the call is given up.
__device__ __forceinline__ bool run_bulk(const Task& task, const Peers& peers, bool two_shot,
                                         Link& link) {
  __shared__ BulkState state;
  const int ranks = task.geometry.ranks;
  // The second warp plans, while the first waits for the other ranks.
  const unsigned distance = threadIdx.x - 32;
  if (distance < ranks) {
    state.from[distance] = link.bulk(peers.rank, distance);
    state.to[distance] = link.bulk(distance, peers.rank);
    state.kept[distance] = link.bulk(distance, distance);
    state.factors[distance] = distance == peers.rank ? task.factor : 1;
  } else if (threadIdx.x == 0) {
    state.stretch = stretch_of_block(task);
    state.piece = peers.bulk_lane * (two_shot ? ranks : 1);
    state.last_round = (state.stretch.size + state.piece - 1) / state.piece * (two_shot ? 2 : 1);
  }
  const auto plan = [&](unsigned round) {
    if (distance >= ranks) return;
    BulkPlanner planner(task, peers, link, state, distance);
    two_shot ? planner.two_shot(round) : planner.one_shot(round);
    if (peers.prefetches && round > 0) {
      prefetch(state.moves[distance]);
      prefetch(state.moves[ranks + distance]);
    }
  };
  if (link.has_given_up()) return false;  // Also the barrier after the set-up.
  plan(0);
  __syncthreads();

  for (unsigned round = 0;; ++round) {
    if (round < state.last_round) link.begin_step();
    run_all(state.moves, 2 * ranks, task.reduction);
    if (round == state.last_round) return true;
    if (!link.meet(true, [&] { plan(round + 1); })) return false;
    if (!task.is_long) admit_next_kernel();
  }
}

}  // namespace tutti::cuda
