#include "collective/schedules/algorithms.h"

#include <algorithm>
#include <array>
#include <bit>

#include "core/thresholds.h"

namespace tutti {
namespace {

constexpr bool kFresh = true;

// The ranks in a circle, as one of them sees it, and the vector that they work on.
struct Ring {
  int rank;
  const Geometry& geometry;

  int size() const { return geometry.ranks; }
  int ahead(int steps) const { return (rank + steps) % size(); }
  int behind(int steps) const { return (rank + size() - steps) % size(); }
  int next() const { return ahead(1); }
  int previous() const { return behind(1); }
  int from_root() const { return behind(geometry.root); }

  Range whole() const { return {0, geometry.bytes}; }
  Range share(int owner) const {
    return geometry.has_parts() ? geometry.part(owner)
                                : whole().share(owner, size(), geometry.unit);
  }
};

// Size - 1 rounds. Rank r ends up with the reduced share r.
void ring_reduce_scatter(Schedule& schedule, Ring ring) {
  for (int step = 1; step < ring.size(); ++step) {
    schedule.round()
        .send(ring.next(), ring.share(ring.behind(step)))
        .receive_and_reduce(ring.previous(), ring.share(ring.behind(step + 1)),
                            step + 1 == ring.size(), kFresh);
  }
}

// Size - 1 rounds. Rank `informed` has everything already, and is sent nothing.
void ring_allgather(Schedule& schedule, Ring ring, int informed = -1) {
  for (int step = 1; step < ring.size(); ++step) {
    schedule.round();
    if (ring.next() != informed) schedule.send(ring.next(), ring.share(ring.behind(step - 1)));
    if (ring.rank != informed) schedule.receive(ring.previous(), ring.share(ring.behind(step)));
  }
}

// One round, in which each source sends `piece(source, target)` straight to each target.
template <class Piece>
void direct(Schedule& schedule, Ring ring, Party from, Party to, Piece piece) {
  const Geometry roles{.from = from, .to = to, .root = ring.geometry.root};
  schedule.round();
  for (int step = 1; step < ring.size(); ++step) {
    const int target = ring.ahead(step);
    if (roles.is_source(ring.rank) && roles.is_target(target))
      schedule.send(target, piece(ring.rank, target));
    const int source = ring.behind(step);
    if (!roles.is_source(source) || !roles.is_target(ring.rank)) continue;
    if (roles.reduces())
      schedule.receive_and_reduce(source, piece(source, ring.rank), true);
    else
      schedule.receive(source, piece(source, ring.rank));
  }
}

void hand_to_owners(Schedule& schedule, Ring ring, Party from) {
  direct(schedule, ring, from, Party::owner, [&](int, int target) { return ring.share(target); });
}

void hand_from_owners(Schedule& schedule, Ring ring, Party to) {
  direct(schedule, ring, Party::owner, to, [&](int source, int) { return ring.share(source); });
}

void hand_whole(Schedule& schedule, Ring ring) {
  direct(schedule, ring, ring.geometry.from, ring.geometry.to,
         [&](int, int) { return ring.whole(); });
}

// Between input and output, for the collectives that pass nothing on.
void exchange_parts(Schedule& schedule, Ring ring) {
  const Geometry& g = ring.geometry;
  schedule.round();
  for (int step = 1; step < ring.size(); ++step) {
    const int target = ring.ahead(step);
    const int source = ring.behind(step);
    if (g.is_source(ring.rank) && g.is_target(target))
      schedule.send(target, {g.in_offset(target), g.length(ring.rank, target)});
    if (g.is_source(source) && g.is_target(ring.rank))
      schedule.receive(source, {g.out_offset(source), g.length(source, ring.rank)});
  }
}

// The first `core` ranks are a grid with sides of `base`, the last side shorter. A level is one
// dimension: the ranks that differ in that digit alone.
struct Grid {
  struct Level {
    int rank, stride, side;
    int digit() const { return rank / stride % side; }
    int member(int index) const { return rank + (index - digit()) * stride; }
  };

  Grid(int rank, int ranks, int base) {
    for (int side = std::min(base, ranks); side > 1; side = std::min(base, ranks / core)) {
      levels[depth++] = {rank, core, side};
      core *= side;
    }
  }

  int core = 1;
  int depth = 0;
  std::array<Level, 32> levels{};
};

// The ranks beyond the grid, fewer than those in it, each lean on one: they hand over their input
// first, and get the result last.
template <class Allreduce>
void on_grid(Schedule& schedule, Ring ring, const Grid& grid, Allreduce allreduce) {
  if (ring.rank >= grid.core) {
    schedule.round().send(ring.rank - grid.core, ring.whole());
    schedule.round().receive(ring.rank - grid.core, ring.whole());
    return;
  }
  const int guest = ring.rank + grid.core;
  if (guest < ring.size()) schedule.round().receive_and_reduce(guest, ring.whole(), false);
  allreduce();
  if (guest < ring.size()) schedule.round().send(guest, ring.whole());
}

// log2(size) rounds, in each of which partners swap and reduce the whole vector.
void recursive_doubling(Schedule& schedule, Ring ring) {
  const Grid grid(ring.rank, ring.size(), 2);
  on_grid(schedule, ring, grid, [&] {
    for (int level = 0; level < grid.depth; ++level) {
      const int partner = ring.rank ^ (1 << level);
      schedule.round()
          .send(partner, ring.whole())
          .receive_and_reduce(partner, ring.whole(), level + 1 == grid.depth);
    }
  });
}

// Reduce-scatters `range` along one dimension, recurses on this rank's piece, and allgathers.
void bcube_level(Schedule& schedule, Ring ring, const Grid& grid, int depth, Range range) {
  if (depth == grid.depth) return;
  const Grid::Level level = grid.levels[depth];
  const auto piece = [&](int digit) { return range.share(digit, level.side, ring.geometry.unit); };
  const Range own = piece(level.digit());

  schedule.round();
  for (int digit = 0; digit < level.side; ++digit) {
    if (digit == level.digit()) continue;
    schedule.send(level.member(digit), piece(digit))
        .receive_and_reduce(level.member(digit), own, depth + 1 == grid.depth);
  }
  bcube_level(schedule, ring, grid, depth + 1, own);
  schedule.round();
  for (int digit = 0; digit < level.side; ++digit) {
    if (digit != level.digit())
      schedule.send(level.member(digit), own).receive(level.member(digit), piece(digit));
  }
}

void bcube(Schedule& schedule, Ring ring, int base) {
  const Grid grid(ring.rank, ring.size(), base);
  on_grid(schedule, ring, grid, [&] { bcube_level(schedule, ring, grid, 0, ring.whole()); });
}

// Chunk `index` of a pipeline. Empty before the first and after the last.
Range chunk_of(Range range, ptrdiff_t index, size_t chunk) {
  if (index < 0) return {};
  return {range.begin + index * chunk, Range::clip(range.size, index * chunk, chunk)};
}

// Two binary trees, each with half of the vector. The second is the mirror image of the first, so
// a rank is a leaf in one of them. Chunks flow up and back down, one level a round.
void double_binary_tree(Schedule& schedule, Ring ring, size_t chunk) {
  const auto depth_of = [](int node) {
    return static_cast<int>(std::bit_width(static_cast<unsigned>(node) + 1)) - 1;
  };
  const int height = depth_of(ring.size() - 1);
  const auto half = [&](int tree) { return ring.whole().share(tree, 2, ring.geometry.unit); };
  const auto rounds = static_cast<ptrdiff_t>(divide_up(half(0).size, chunk)) + 2L * height;

  for (ptrdiff_t round = 0; round < rounds; ++round) {
    schedule.round();
    for (int tree = 0; tree < 2; ++tree) {
      const auto mirror = [&](int node) { return tree == 0 ? node : ring.size() - 1 - node; };
      const int node = mirror(ring.rank);
      const int depth = depth_of(node);
      const bool is_leaf = 2 * node + 1 >= ring.size();
      // What crosses the edge above a node of some depth, in this round.
      const auto rising = [&](int at) {
        return chunk_of(half(tree), round - (height - at), chunk);
      };
      const auto falling = [&](int at) {
        return chunk_of(half(tree), round - (height + at - 1), chunk);
      };
      if (node > 0)
        schedule.send(mirror((node - 1) / 2), rising(depth), is_leaf)
            .receive(mirror((node - 1) / 2), falling(depth));
      for (int child = 2 * node + 1; child <= 2 * node + 2 && child < ring.size(); ++child) {
        schedule.receive_and_reduce(mirror(child), rising(depth + 1), node == 0, kFresh)
            .send(mirror(child), falling(depth + 1));
      }
    }
  }
}

// log2(size) rounds, each of which doubles the ranks that have the vector.
void binomial_broadcast(Schedule& schedule, Ring ring) {
  const int place = ring.from_root();
  for (int reach = 1; reach < ring.size(); reach *= 2) {
    if (place < reach && place + reach < ring.size())
      schedule.round().send(ring.ahead(reach), ring.whole());
    if (place >= reach && place < 2 * reach)
      schedule.round().receive(ring.behind(reach), ring.whole());
  }
}

// The same tree, from the leaves to the root.
void binomial_reduce(Schedule& schedule, Ring ring) {
  const int place = ring.from_root();
  for (auto reach = static_cast<int>(std::bit_floor(static_cast<unsigned>(ring.size() - 1)));
       reach > 0; reach /= 2) {
    if (place < reach && place + reach < ring.size())
      schedule.round().receive_and_reduce(ring.ahead(reach), ring.whole(), reach == 1);
    if (place >= reach && place < 2 * reach)
      schedule.round().send(ring.behind(reach), ring.whole());
  }
}

// Each rank passes one chunk on while it receives the next.
void chain_broadcast(Schedule& schedule, Ring ring, size_t chunk) {
  const auto chunks = static_cast<ptrdiff_t>(divide_up(ring.geometry.bytes, chunk));
  for (ptrdiff_t index = 0; index <= chunks; ++index) {
    schedule.round();
    if (ring.from_root() > 0)
      schedule.receive(ring.previous(), chunk_of(ring.whole(), index, chunk));
    if (ring.next() != ring.geometry.root)
      schedule.send(ring.next(), chunk_of(ring.whole(), index - 1, chunk));
  }
}

void build_reduction(Schedule& schedule, const Recipe& recipe, Ring ring) {
  const Party to = ring.geometry.to;
  switch (recipe.algorithm) {
    case Algorithm::recursive_doubling:
      return recursive_doubling(schedule, ring);
    case Algorithm::halving_doubling:
      return bcube(schedule, ring, 2);
    case Algorithm::bcube:
      return bcube(schedule, ring, recipe.base);
    case Algorithm::tree:
      return double_binary_tree(schedule, ring, recipe.chunk);
    case Algorithm::binomial:
      return binomial_reduce(schedule, ring);
    case Algorithm::one_shot:
      return hand_whole(schedule, ring);
    case Algorithm::ring:
      ring_reduce_scatter(schedule, ring);
      if (to == Party::all) return ring_allgather(schedule, ring);
      break;
    default:
      hand_to_owners(schedule, ring, Party::all);
  }
  if (to != Party::owner) hand_from_owners(schedule, ring, to);
}

void build_broadcast(Schedule& schedule, const Recipe& recipe, Ring ring) {
  switch (recipe.algorithm) {
    case Algorithm::binomial:
      return binomial_broadcast(schedule, ring);
    case Algorithm::chain:
      return chain_broadcast(schedule, ring, recipe.chunk);
    case Algorithm::scatter_allgather:
      hand_to_owners(schedule, ring, Party::root);
      return ring_allgather(schedule, ring, ring.geometry.root);
    default:
      return hand_whole(schedule, ring);
  }
}

}  // namespace

std::span<const Algorithm> algorithms_for(const Geometry& geometry, bool in_rank_order) {
  using enum Algorithm;
  // Those that fold in rank order come first.
  static constexpr std::array kAllreduce{direct,           one_shot, ring, recursive_doubling,
                                         halving_doubling, bcube,    tree};
  static constexpr std::array kReduce{direct, one_shot, ring, binomial};
  static constexpr std::array kByParts{direct, ring};
  static constexpr std::array kBroadcast{direct, binomial, chain, scatter_allgather};

  if (geometry.reduces()) {
    if (geometry.to == Party::owner) return std::span(kByParts).first(in_rank_order ? 1 : 2);
    const auto all = geometry.to == Party::all ? std::span<const Algorithm>(kAllreduce) : kReduce;
    return in_rank_order ? all.first(2) : all;
  }
  if (!geometry.has_parts()) return kBroadcast;
  return std::span(kByParts).first(geometry.to == Party::all ? 2 : 1);
}

size_t window_for(const Recipe& recipe, const Geometry& geometry) {
  const size_t ranks = geometry.ranks;
  const size_t message = tuning.message_bytes;
  if (!geometry.reduces() && !geometry.has_parts()) return std::max<size_t>(ranks, 64) * message;
  if (!geometry.reduces() && geometry.from != geometry.to) return SIZE_MAX;
  const bool holds_all_inputs = geometry.has_parts() || recipe.algorithm == Algorithm::one_shot;
  const bool needs_scratch = holds_all_inputs || geometry.to != Party::all ||
                             recipe.algorithm == Algorithm::recursive_doubling;
  return Geometry::piece_for((needs_scratch ? std::min<size_t>(ranks, 16) : ranks) * message,
                             holds_all_inputs ? ranks : 1);
}

void build_schedule(Schedule& schedule, const Recipe& recipe, const Geometry& geometry, int rank) {
  schedule.clear();
  const Ring ring{rank, geometry};
  if (geometry.reduces())
    build_reduction(schedule, recipe, ring);
  else if (!geometry.has_parts())
    build_broadcast(schedule, recipe, ring);
  else if (geometry.to != Party::all)
    exchange_parts(schedule, ring);
  else if (recipe.algorithm == Algorithm::ring)
    ring_allgather(schedule, ring);
  else
    hand_from_owners(schedule, ring, Party::all);
}

}  // namespace tutti
