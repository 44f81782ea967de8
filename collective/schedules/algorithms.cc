#include "collective/schedules/algorithms.h"

#include <algorithm>
#include <array>
#include <bit>

#include "collective/schedules/bcube_grid.h"
#include "core/thresholds.h"

namespace tutti {
namespace {

constexpr bool kFromInput = true;

// One rank's view of the ranks as a ring, and of the vector that they work on.
struct Ring {
  int rank;
  const CollShape& shape;

  int size() const { return shape.ranks; }
  int ahead(int steps) const { return (rank + steps) % size(); }
  int behind(int steps) const { return (rank + size() - steps) % size(); }
  int next() const { return ahead(1); }
  int previous() const { return behind(1); }
  int from_root() const { return behind(shape.root); }

  Range whole() const { return {0, shape.bytes}; }
  Range shard(int owner) const {
    return shape.has_parts() ? shape.part(owner) : whole().shard(owner, size(), shape.unit);
  }
};

// Ring reduce-scatter: size - 1 rounds, each sending one shard. Rank r ends up with the reduced
// shard r.
void ring_reduce_scatter(Schedule& schedule, Ring ring) {
  for (int step = 1; step < ring.size(); ++step) {
    schedule.round()
        .send(ring.next(), ring.shard(ring.behind(step)))
        .receive_and_reduce(ring.previous(), ring.shard(ring.behind(step + 1)),
                            step + 1 == ring.size(), kFromInput);
  }
}

// Ring allgather: size - 1 rounds, each passing one shard on. Rank `skip_rank` has everything
// already, and is sent nothing.
void ring_allgather(Schedule& schedule, Ring ring, int skip_rank = -1) {
  for (int step = 1; step < ring.size(); ++step) {
    schedule.round();
    if (ring.next() != skip_rank) schedule.send(ring.next(), ring.shard(ring.behind(step - 1)));
    if (ring.rank != skip_rank) schedule.receive(ring.previous(), ring.shard(ring.behind(step)));
  }
}

// One round, in which each source sends `range_of(source, target)` straight to each target.
template <class RangeOf>
void direct(Schedule& schedule, Ring ring, Role from, Role to, RangeOf range_of) {
  const CollShape roles{.from = from, .to = to, .root = ring.shape.root};
  schedule.round();
  for (int step = 1; step < ring.size(); ++step) {
    const int target = ring.ahead(step);
    if (roles.is_source(ring.rank) && roles.is_target(target))
      schedule.send(target, range_of(ring.rank, target));
    const int source = ring.behind(step);
    if (!roles.is_source(source) || !roles.is_target(ring.rank)) continue;
    if (roles.reduces())
      schedule.receive_and_reduce(source, range_of(source, ring.rank), true);
    else
      schedule.receive(source, range_of(source, ring.rank));
  }
}

// Sends each shard to its owner. If all ranks send, the owner reduces: a reduce-scatter.
void direct_scatter(Schedule& schedule, Ring ring, Role from) {
  direct(schedule, ring, from, Role::owner, [&](int, int target) { return ring.shard(target); });
}

// Each owner sends its shard to the root, or to all ranks.
void direct_gather(Schedule& schedule, Ring ring, Role to) {
  direct(schedule, ring, Role::owner, to, [&](int source, int) { return ring.shard(source); });
}

// Each source sends the whole vector to each target: a one-shot reduction, or a flat broadcast.
void direct_whole(Schedule& schedule, Ring ring) {
  direct(schedule, ring, ring.shape.from, ring.shape.to, [&](int, int) { return ring.whole(); });
}

// Gather, scatter and alltoall: one round, straight from each input to each output.
void exchange_parts(Schedule& schedule, Ring ring) {
  const CollShape& shape = ring.shape;
  schedule.round();
  for (int step = 1; step < ring.size(); ++step) {
    const int target = ring.ahead(step);
    const int source = ring.behind(step);
    if (shape.is_source(ring.rank) && shape.is_target(target))
      schedule.send(target, {shape.in_offset(target), shape.length(ring.rank, target)});
    if (shape.is_source(source) && shape.is_target(ring.rank))
      schedule.receive(source, {shape.out_offset(source), shape.length(source, ring.rank)});
  }
}

// Runs `allreduce` on the ranks of the grid. Each extra rank, beyond the grid, sends its input to a
// partner in the grid first, and gets the result from that partner last.
template <class Allreduce>
void on_grid(Schedule& schedule, Ring ring, const BcubeGrid& grid, Allreduce allreduce) {
  if (ring.rank >= grid.size) {
    schedule.round().send(ring.rank - grid.size, ring.whole());
    schedule.round().receive(ring.rank - grid.size, ring.whole());
    return;
  }
  const int extra_rank = ring.rank + grid.size;
  if (extra_rank < ring.size())
    schedule.round().receive_and_reduce(extra_rank, ring.whole(), false);
  allreduce();
  if (extra_rank < ring.size()) schedule.round().send(extra_rank, ring.whole());
}

// Recursive doubling: log2(size) rounds, in each of which partners swap and reduce the whole
// vector.
void recursive_doubling(Schedule& schedule, Ring ring) {
  const BcubeGrid grid(ring.size(), 2);
  on_grid(schedule, ring, grid, [&] {
    for (int level = 0; level < grid.depth; ++level) {
      const int partner = ring.rank ^ (1 << level);
      schedule.round()
          .send(partner, ring.whole())
          .receive_and_reduce(partner, ring.whole(), level + 1 == grid.depth);
    }
  });
}

// Reduce-scatters `range` along one dimension, recurses on this rank's shard, and allgathers.
void bcube_level(Schedule& schedule, Ring ring, const BcubeGrid& grid, int depth, Range range) {
  if (depth == grid.depth) return;
  const BcubeGrid::Level level = grid.levels[depth];
  const auto range_of = [&](int digit) { return range.shard(digit, level.side, ring.shape.unit); };
  const int own_digit = level.digit_of(ring.rank);
  const Range own = range_of(own_digit);

  schedule.round();
  for (int digit = 0; digit < level.side; ++digit) {
    if (digit == own_digit) continue;
    const int peer = level.peer_of(ring.rank, digit);
    schedule.send(peer, range_of(digit)).receive_and_reduce(peer, own, depth + 1 == grid.depth);
  }
  bcube_level(schedule, ring, grid, depth + 1, own);
  schedule.round();
  for (int digit = 0; digit < level.side; ++digit) {
    if (digit == own_digit) continue;
    const int peer = level.peer_of(ring.rank, digit);
    schedule.send(peer, own).receive(peer, range_of(digit));
  }
}

// Allreduce on a grid. With base 2 this is recursive halving and doubling.
void bcube(Schedule& schedule, Ring ring, int base) {
  const BcubeGrid grid(ring.size(), base);
  on_grid(schedule, ring, grid, [&] { bcube_level(schedule, ring, grid, 0, ring.whole()); });
}

// Chunk `index` of a pipeline. Empty before the first and after the last.
Range chunk_of(Range range, ptrdiff_t index, size_t chunk_bytes) {
  if (index < 0) return {};
  return {range.begin + index * chunk_bytes,
          Range::clip(range.size, index * chunk_bytes, chunk_bytes)};
}

// Allreduce on two binary trees, each with half of the vector. The second mirrors the first, so
// every rank is a leaf in at least one. Chunks are reduced up to the root and broadcast back down,
// one level a round.
void double_binary_tree(Schedule& schedule, Ring ring, size_t chunk_bytes) {
  const auto depth_of = [](int node) {
    return static_cast<int>(std::bit_width(static_cast<unsigned>(node) + 1)) - 1;
  };
  const int height = depth_of(ring.size() - 1);
  const auto half = [&](int tree) { return ring.whole().shard(tree, 2, ring.shape.unit); };
  const auto rounds = static_cast<ptrdiff_t>(divide_up(half(0).size, chunk_bytes)) + 2L * height;

  for (ptrdiff_t round = 0; round < rounds; ++round) {
    schedule.round();
    for (int tree = 0; tree < 2; ++tree) {
      const auto mirror = [&](int node) { return tree == 0 ? node : ring.size() - 1 - node; };
      const int node = mirror(ring.rank);
      const int depth = depth_of(node);
      const bool is_leaf = 2 * node + 1 >= ring.size();
      // The chunks that cross the edge above a node of depth `at` in this round.
      const auto up_chunk = [&](int at) {
        return chunk_of(half(tree), round - (height - at), chunk_bytes);
      };
      const auto down_chunk = [&](int at) {
        return chunk_of(half(tree), round - (height + at - 1), chunk_bytes);
      };
      if (node > 0)
        schedule.send(mirror((node - 1) / 2), up_chunk(depth), is_leaf)
            .receive(mirror((node - 1) / 2), down_chunk(depth));
      for (int child = 2 * node + 1; child <= 2 * node + 2 && child < ring.size(); ++child) {
        schedule.receive_and_reduce(mirror(child), up_chunk(depth + 1), node == 0, kFromInput)
            .send(mirror(child), down_chunk(depth + 1));
      }
    }
  }
}

// Binomial tree: log2(size) rounds, each of which doubles the ranks that have the vector.
void binomial_broadcast(Schedule& schedule, Ring ring) {
  const int position = ring.from_root();
  for (int distance = 1; distance < ring.size(); distance *= 2) {
    if (position < distance && position + distance < ring.size())
      schedule.round().send(ring.ahead(distance), ring.whole());
    if (position >= distance && position < 2 * distance)
      schedule.round().receive(ring.behind(distance), ring.whole());
  }
}

// The same tree, from the leaves to the root.
void binomial_reduce(Schedule& schedule, Ring ring) {
  const int position = ring.from_root();
  for (auto distance = static_cast<int>(std::bit_floor(static_cast<unsigned>(ring.size() - 1)));
       distance > 0; distance /= 2) {
    if (position < distance && position + distance < ring.size())
      schedule.round().receive_and_reduce(ring.ahead(distance), ring.whole(), distance == 1);
    if (position >= distance && position < 2 * distance)
      schedule.round().send(ring.behind(distance), ring.whole());
  }
}

// Pipelined chain from the root: each rank forwards one chunk while it receives the next.
void chain_broadcast(Schedule& schedule, Ring ring, size_t chunk_bytes) {
  const auto chunks = static_cast<ptrdiff_t>(divide_up(ring.shape.bytes, chunk_bytes));
  for (ptrdiff_t index = 0; index <= chunks; ++index) {
    schedule.round();
    if (ring.from_root() > 0)
      schedule.receive(ring.previous(), chunk_of(ring.whole(), index, chunk_bytes));
    if (ring.next() != ring.shape.root)
      schedule.send(ring.next(), chunk_of(ring.whole(), index - 1, chunk_bytes));
  }
}

void build_reduction(Schedule& schedule, const AlgorithmChoice& choice, Ring ring) {
  const Role to = ring.shape.to;
  switch (choice.algorithm) {
    case Algorithm::recursive_doubling:
      return recursive_doubling(schedule, ring);
    case Algorithm::halving_doubling:
      return bcube(schedule, ring, 2);
    case Algorithm::bcube:
      return bcube(schedule, ring, choice.base);
    case Algorithm::tree:
      return double_binary_tree(schedule, ring, choice.pipeline_bytes);
    case Algorithm::binomial:
      return binomial_reduce(schedule, ring);
    case Algorithm::one_shot:
      return direct_whole(schedule, ring);
    case Algorithm::ring:
      ring_reduce_scatter(schedule, ring);
      if (to == Role::all) return ring_allgather(schedule, ring);
      break;
    default:
      direct_scatter(schedule, ring, Role::all);
  }
  if (to != Role::owner) direct_gather(schedule, ring, to);
}

void build_broadcast(Schedule& schedule, const AlgorithmChoice& choice, Ring ring) {
  switch (choice.algorithm) {
    case Algorithm::binomial:
      return binomial_broadcast(schedule, ring);
    case Algorithm::chain:
      return chain_broadcast(schedule, ring, choice.pipeline_bytes);
    case Algorithm::scatter_allgather:
      direct_scatter(schedule, ring, Role::root);
      return ring_allgather(schedule, ring, ring.shape.root);
    default:
      return direct_whole(schedule, ring);
  }
}

}  // namespace

std::span<const Algorithm> algorithms_for(const CollShape& shape, bool in_rank_order) {
  using enum Algorithm;
  // Those that reduce in rank order come first.
  static constexpr std::array kAllreduce{direct,           one_shot, ring, recursive_doubling,
                                         halving_doubling, bcube,    tree};
  static constexpr std::array kReduce{direct, one_shot, ring, binomial};
  static constexpr std::array kByParts{direct, ring};
  static constexpr std::array kBroadcast{direct, binomial, chain, scatter_allgather};

  if (shape.reduces()) {
    if (shape.to == Role::owner) return std::span(kByParts).first(in_rank_order ? 1 : 2);
    const auto all = shape.to == Role::all ? std::span<const Algorithm>(kAllreduce) : kReduce;
    return in_rank_order ? all.first(2) : all;
  }
  if (!shape.has_parts()) return kBroadcast;
  return std::span(kByParts).first(shape.to == Role::all ? 2 : 1);
}

size_t chunk_bytes_of(const AlgorithmChoice& choice, const CollShape& shape) {
  const size_t ranks = shape.ranks;
  const size_t message = thresholds.message_bytes;
  if (!shape.reduces() && !shape.has_parts())
    return std::max<size_t>(ranks, thresholds.min_broadcast_messages) * message;
  // Gather, scatter and allgather use no scratch memory, and so run as one chunk.
  if (!shape.reduces() && shape.from != shape.to) return SIZE_MAX;
  const bool holds_all_inputs = shape.has_parts() || choice.algorithm == Algorithm::one_shot;
  const bool needs_scratch = holds_all_inputs || shape.to != Role::all ||
                             choice.algorithm == Algorithm::recursive_doubling;
  return CollShape::chunk_bytes_for(
      (needs_scratch ? std::min<size_t>(ranks, thresholds.max_scratch_messages) : ranks) * message,
      holds_all_inputs ? ranks : 1);
}

void build_schedule(Schedule& schedule, const AlgorithmChoice& choice, const CollShape& shape,
                    int rank) {
  schedule.clear();
  const Ring ring{rank, shape};
  if (shape.reduces())
    build_reduction(schedule, choice, ring);
  else if (!shape.has_parts())
    build_broadcast(schedule, choice, ring);
  else if (shape.to != Role::all)
    exchange_parts(schedule, ring);
  else if (choice.algorithm == Algorithm::ring)
    ring_allgather(schedule, ring);
  else
    direct_gather(schedule, ring, Role::all);
}

}  // namespace tutti
