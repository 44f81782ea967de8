#pragma once

// The Simple protocol, as in NCCL: a block stores data in its slots at the other ranks, and then
// the barrier publishes the data with a fence and a flag. Each block has its own range of the
// buffers, and pipelines that range in chunks. A round consumes what arrived in the last step, and
// sends what the peers consume after the next barrier.
//
// One shot, for any collective. Round i sends chunk i from the sources to the targets, and reduces
// or copies chunk i - 1 into the output. In host memory, a source that sends the same to all
// targets stores it once, in its own slot.
//
// Two shots, for allreduce, reduce and broadcast. A chunk has one shard for each of its
// ShardOwners.
//   Round 2i:      the sources send the shards of chunk i to their owners, and the targets copy the
//                  results of chunk i - 1 into the output.
//   Round 2i + 1:  each owner reduces its shard, and sends the result to the targets. On one
//                  GPU, if several other ranks need the result, the owner stores it in its own
//                  slot, and they pull it from there: one copy in place of many keeps the scratch
//                  memory in L2. The same goes for host memory. With peer access nothing is pulled,
//                  since a read takes a round trip.

#include "cuda/kernels/primitives/block_sync.cuh"
#include "cuda/kernels/primitives/loops.cuh"
#include "cuda/kernels/simple.h"

namespace tutti::cuda {

static_assert(2 * kMaxLocalRanks <= kWarpSize,
              "a round has two operations for each rank, and run_all takes one for each lane");

// What a block works on: a range of the call's buffers, or of one buffer of a batch.
struct SimpleWork {
  const std::byte* in;
  std::byte* out;
  Range range;
};

// One block's state, in shared memory. The slots are those of even steps.
struct SimpleState {
  std::byte* from[kMaxLocalRanks];  // By source: its slot in this rank's scratch memory.
  std::byte* to[kMaxLocalRanks];    // By target: this rank's slot in the target's scratch memory.
  // By owner: its slot to itself, from which targets pull. With peer access, by target: where this
  // rank's shard of a broadcast goes.
  std::byte* results[kMaxLocalRanks];
  double factors[kMaxLocalRanks];      // 1 for other ranks, which scale their data as they send it.
  ReduceCopy ops[2 * kMaxLocalRanks];  // Sends, then receives: other ranks wait for the sends.
  const std::byte* in;                 // These three are the SimpleWork.
  std::byte* out;
  Range block_range;
  size_t chunk_bytes;
  unsigned last_round;
};

// Apart from the template that uses it, where nvcc would ask for its initialisation.
__device__ __forceinline__ SimpleState& simple_state() {
  __shared__ SimpleState state;
  return state;
}

// One thread plans a round's send to, and receive from, the rank `distance` places ahead. Each rank
// thus starts with a different peer, and no link carries all ranks' first stores. The thread at
// distance 0 plans what involves all ranks at once: a reduction, or a send to all.
//
// A round reads the slots of the last step, at `receive_offset`, and writes those of its own.
class SimplePlanner {
 public:
  __device__ SimplePlanner(const CollArgs& args, const Peers& peers, SimpleState& state,
                           int distance, size_t receive_offset, size_t send_offset)
      : args_(args),
        shape_(shape_of(args)),
        state_(state),
        medium_(peers.medium),
        rank_(peers.rank),
        peer_((rank_ + distance) % shape_.ranks),
        receive_offset_(receive_offset),
        send_offset_(send_offset),
        receive_(state.ops[shape_.ranks + distance]),
        send_(state.ops[distance]) {
    receive_.bytes = send_.bytes = 0;
  }

  __device__ void plan(SimpleSteps steps, unsigned round) {
    if (steps.two_shot)
      two_shot(round);
    else
      one_shot(round);
  }

 private:
  __device__ void one_shot(unsigned round) {
    // How many bytes of `range` go from `source` to `target`.
    const auto size = [&](Range range, int source, int target) -> size_t {
      if (!shape_.is_source(source) || !shape_.is_target(target)) return 0;
      return Range::clip(shape_.length(source, target), range.begin, range.size);
    };
    const Range next = chunk(round);
    if (shape_.to == Role::all && peer_ == rank_) {
      send(next.begin, medium_ == Medium::host ? slot_at(rank_) : all_targets(nullptr),
           size(next, rank_, rank_));
    }
    if (shape_.to != Role::all && peer_ != rank_)
      send(shape_.in_offset(peer_) + next.begin, slot_at(peer_), size(next, rank_, peer_));
    if (round == 0) return;

    const Range last = chunk(round - 1);
    std::byte* out = state_.out + shape_.out_offset(peer_) + last.begin;
    const size_t own = shape_.in_offset(rank_) + last.begin;
    // The thread at distance 0 plans the reduction, or else the copy of this rank's own data, which
    // a call in place does not need.
    if (peer_ != rank_)
      receive(state_.from, out, shape_.reduces() ? 0 : size(last, peer_, rank_));
    else if (shape_.reduces() || state_.in + own != out)
      combine(own, PtrList::user(out), size(last, rank_, rank_), rank_);
  }

  __device__ void two_shot(unsigned round) {
    const auto shard = [&](unsigned index, int owner) {
      return ShardOwners::of(shape_, medium_ == Medium::one_gpu).shard(chunk(index), owner);
    };
    // That rank has the result already.
    const bool is_broadcast_root = !shape_.reduces() && rank_ == shape_.root;
    const bool targets_pull =
        medium_ != Medium::own_gpus && shape_.to == Role::all && shape_.ranks > 2;
    if (round % 2 == 0 && peer_ != rank_) {
      const Range next = shard(round / 2, peer_);
      if (shape_.is_source(rank_)) send(next.begin, slot_at(peer_), next.size);
      if (round == 0 || is_broadcast_root || !shape_.is_target(rank_)) return;
      const Range last = shard(round / 2 - 1, peer_);
      receive(targets_pull ? state_.results : state_.from, state_.out + last.begin, last.size);
    } else if (round % 2 == 1 && peer_ == rank_) {
      const Range own = shard(round / 2, rank_);
      std::byte* out = is_broadcast_root ? nullptr : state_.out + own.begin;
      combine(own.begin, result_sinks(out, targets_pull), own.size, shape_.root);
    }
  }

  __device__ Range chunk(unsigned index) const {
    return {state_.block_range.begin + index * state_.chunk_bytes,
            Range::clip(state_.block_range.size, index * state_.chunk_bytes, state_.chunk_bytes)};
  }
  __device__ PtrList slot_at(int target) const {
    return PtrList::one(state_.to + target, send_offset_);
  }
  // This rank's slot at every other rank, and `own`, which may be null.
  __device__ PtrList all_targets(std::byte* own) const {
    return {state_.to, send_offset_, own, shape_.ranks, rank_};
  }
  // Where an owner stores the result for its shard. `out` is the shard's place in its own output.
  __device__ PtrList result_sinks(std::byte* out, bool targets_pull) const {
    if (targets_pull) return {state_.results + rank_, send_offset_, out, 2, 1};  // Slot and `out`.
    if (medium_ == Medium::own_gpus && shape_.is_broadcast() && rank_ != shape_.root) {
      // The list's one exception leaves the root out, so `out` needs an entry.
      state_.results[rank_] = out - send_offset_;
      return {state_.results, send_offset_, nullptr, shape_.ranks, shape_.root};
    }
    if (shape_.to == Role::all) return all_targets(out);
    if (rank_ == shape_.root) return PtrList::user(out);
    return slot_at(shape_.root);
  }
  // All ranks' data for a reduction, or else the data of `source`. This rank's data is in no slot,
  // but at `offset` in its input.
  __device__ PtrList sources_of(size_t offset, int source) const {
    if (shape_.reduces())
      return {state_.from, receive_offset_, const_cast<std::byte*>(state_.in) + offset,
              shape_.ranks, rank_};
    if (source == rank_) return PtrList::user(state_.in + offset);
    return PtrList::one(state_.from + source, receive_offset_);
  }
  __device__ const double* factors() const { return args_.factor != 1 ? state_.factors : nullptr; }

  __device__ void send(size_t offset, const PtrList& sinks, size_t bytes) {
    send_ = {PtrList::user(state_.in + offset), sinks, bytes,
             args_.factor != 1 ? state_.factors + rank_ : nullptr};
  }
  __device__ void receive(std::byte* const* slots, std::byte* out, size_t bytes) {
    receive_ = {PtrList::one(slots + peer_, receive_offset_), PtrList::user(out), bytes};
  }
  // Reduces all ranks' data into `sinks`, or copies the data of `source` there.
  __device__ void combine(size_t offset, const PtrList& sinks, size_t bytes, int source) {
    receive_ = {sources_of(offset, source), sinks, bytes, factors(), shape_.reduces()};
  }

  const CollArgs& args_;
  const CollShape shape_;
  SimpleState& state_;
  Medium medium_;
  int rank_;
  int peer_;
  size_t receive_offset_;
  size_t send_offset_;
  ReduceCopy& receive_;
  ReduceCopy& send_;
};

// Starts loading the user's input for `op` into L2, while the block waits for the other ranks.
__device__ __forceinline__ void prefetch(const ReduceCopy& op) {
  if (op.bytes < 32 || op.sources.own < 0) return;
  const auto begin = (reinterpret_cast<uintptr_t>(op.sources.own_address) + 15) / 16 * 16;
  const unsigned bytes = (static_cast<unsigned>(op.bytes) - 16) / 16 * 16;
  prefetch_to_l2(begin, bytes);
}

__device__ __forceinline__ Range range_of_block(const CollArgs& args, size_t cut = kGpuCacheLine) {
  return Range{0, args.shape.bytes}.shard(blockIdx.x, gridDim.x, cut);
}

// The second warp plans, with a thread for each distance. In the first this wraps to a large
// number.
__device__ __forceinline__ unsigned planned_distance() { return threadIdx.x - kWarpSize; }

// Fills the block's state for run_simple, and plans the first round, which only sends. It touches
// no global memory, so all threads may call it while the previous kernel still runs.
template <class GetWork>
__device__ __forceinline__ void prepare_simple(const CollArgs& args, const Peers& peers,
                                               SimpleSteps steps, GetWork work) {
  SimpleState& state = simple_state();
  const int ranks = args.shape.ranks;
  const bool two_shot = steps.two_shot;
  const auto slot = [&](int target, int source) {
    return BlockSync::simple_slot(peers, ranks, target, source);
  };
  if (const unsigned other = planned_distance(); other < ranks) {
    const bool is_stored_once = peers.in_host_memory() && !two_shot && args.shape.to == Role::all;
    state.from[other] = slot(is_stored_once ? other : peers.rank, other);
    state.to[other] = slot(other, peers.rank);
    state.results[other] = slot(other, peers.medium == Medium::own_gpus ? peers.rank : other);
    state.factors[other] = other == peers.rank ? args.factor : 1;
  } else if (threadIdx.x == 0) {
    const SimpleWork own = work();
    state.in = own.in;
    state.out = own.out;
    state.block_range = own.range;
    state.chunk_bytes = size_t{steps.bytes} *
                        (two_shot ? ShardOwners::of(args.shape, peers.on_one_gpu()).count() : 1);
    state.last_round =
        (state.block_range.size + state.chunk_bytes - 1) / state.chunk_bytes * (two_shot ? 2 : 1);
  }
  __syncthreads();  // Publishes that to the planners.
  if (planned_distance() < ranks)
    SimplePlanner(args, peers, state, planned_distance(), 0, 0).plan(steps, 0);
}

// Runs this block's rounds. In each, all warps run the planned operations, and then the first warp
// runs the barrier while the second plans the next round. Returns false if the call is given up.
template <bool Lean = false>
__device__ __forceinline__ bool run_simple(const CollArgs& args, const Peers& peers,
                                           SimpleSteps steps, BlockSync& sync) {
  SimpleState& state = simple_state();
  const int ranks = args.shape.ranks;
  const unsigned distance = planned_distance();
  const auto plan = [&](unsigned round) {
    if (distance >= ranks) return;
    SimplePlanner(args, peers, state, distance, sync.simple_offset(sync.step()),
                  sync.simple_offset(sync.step() + 1))
        .plan(steps, round);
    if (peers.prefetches) {
      prefetch(state.ops[distance]);
      prefetch(state.ops[ranks + distance]);
    }
  };
  // The first round was planned before its step was known.
  if (distance < ranks) state.ops[distance].sinks.offset = sync.simple_offset(sync.step() + 1);
  __syncthreads();  // Publishes the operations. In later rounds, sync.barrier does.
  if (sync.has_given_up()) return false;

  for (unsigned round = 0;; ++round) {
    // The last round sends nothing, so it takes no step and needs no barrier.
    if (round < state.last_round) sync.begin_step();
    run_all<Lean>(state.ops, 2 * ranks, args.reduction);
    if (round == state.last_round) return true;
    if (!sync.barrier([&] { plan(round + 1); })) return false;
    if (!args.is_long) pdl_trigger();
  }
}

}  // namespace tutti::cuda
