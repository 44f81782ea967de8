#include "collective/schedules/cost_model.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "collective/schedules/bcube_grid.h"
#include "core/thresholds.h"

namespace tutti {
namespace {

// Congestion stops growing at this many further peers, so that it cannot dominate a large job's
// estimate.
constexpr double kMaxCongestingPeers = 50;
// A rank of a double binary tree has a parent and two children in one tree, and a parent in the
// other.
constexpr double kTreePeers = 4;

double estimate_chunk(const AlgorithmChoice& choice, const CollShape& shape, const Costs& costs) {
  const double ranks = shape.ranks;
  const auto bytes = static_cast<double>(shape.whole_bytes());
  const double shard = bytes / ranks;
  const double levels = std::ceil(std::log2(ranks));
  const auto pipeline_bytes = static_cast<double>(choice.pipeline_bytes);
  // A round in which a rank exchanges `each` bytes with every one of `peers`.
  const auto round = [&](double peers, double each, bool reduces) {
    const double per_byte =
        costs.byte * (1 + costs.congestion * std::min(peers - 1, kMaxCongestingPeers)) +
        (reduces ? costs.reduced : 0);
    return costs.latency + peers * (costs.message + each * per_byte);
  };
  // The sum of `level_time(peers, shard bytes)` over a grid's levels, and two rounds for any extra
  // ranks.
  const auto on_grid = [&](int base, auto level_time) {
    const BcubeGrid grid(shape.ranks, base);
    double time = 0;
    for (int depth = 0; depth < grid.depth; ++depth) {
      const auto [stride, side] = grid.levels[depth];
      time += level_time(side - 1, bytes / (stride * side));
    }
    return time + (grid.size < shape.ranks ? round(1, bytes, true) + round(1, bytes, false) : 0);
  };
  const auto scatter_and_gather = [&](double peers, double each) {
    return round(peers, each, true) + round(peers, each, false);
  };
  const bool reduces = shape.reduces();
  const bool gathers = shape.to != Role::owner;

  switch (choice.algorithm) {
    case Algorithm::ring: {
      const double gather = shape.to == Role::root ? round(ranks - 1, shard, false)
                                                   : (ranks - 1) * round(1, shard, false);
      return (reduces ? (ranks - 1) * round(1, shard, true) : 0) + (gathers ? gather : 0);
    }
    case Algorithm::recursive_doubling:
      return on_grid(2, [&](double, double) { return round(1, bytes, true); });
    case Algorithm::halving_doubling:
      return on_grid(2, scatter_and_gather);
    case Algorithm::bcube:
      return on_grid(choice.base, scatter_and_gather);
    case Algorithm::tree:
      return (std::ceil(bytes / 2 / pipeline_bytes) + 2 * std::floor(std::log2(ranks)) - 1) *
             round(kTreePeers, std::min(pipeline_bytes, bytes / 2), true);
    case Algorithm::binomial:
      return levels * round(1, bytes, reduces);
    case Algorithm::chain:
      return (std::ceil(bytes / pipeline_bytes) + ranks - 2) *
             round(1, std::min(pipeline_bytes, bytes), false);
    case Algorithm::scatter_allgather:
      return round(ranks - 1, shard, false) + (ranks - 1) * round(1, shard, false);
    case Algorithm::one_shot:
      return round(ranks - 1, bytes, true);
    default:
      if (shape.has_parts()) return round(ranks - 1, shard, reduces);
      return reduces ? scatter_and_gather(ranks - 1, shard) : round(ranks - 1, bytes, false);
  }
}

}  // namespace

double estimate(const AlgorithmChoice& choice, const CollShape& shape, const Costs& costs) {
  const size_t chunk_bytes = chunk_bytes_of(choice, shape);
  const size_t full_chunks = shape.bytes / chunk_bytes;
  const auto time_of = [&](size_t at) {
    return at < shape.bytes ? estimate_chunk(choice, shape.chunk(at, chunk_bytes), costs) : 0;
  };
  return time_of(full_chunks * chunk_bytes) +
         (full_chunks > 0 ? static_cast<double>(full_chunks) * time_of(0) : 0);
}

AlgorithmChoice choose_algorithm(const CollShape& shape, const Settings& settings,
                                 bool in_rank_order, Algorithm tuned) {
  const Algorithm wanted = tuned != Algorithm::automatic ? tuned : settings.algorithm;
  AlgorithmChoice best;
  double best_time = std::numeric_limits<double>::infinity();
  for (const Algorithm algorithm : algorithms_for(shape, in_rank_order)) {
    const AlgorithmChoice choice{algorithm, settings.bcube_base, thresholds.pipeline_bytes};
    if (algorithm == wanted) return choice;
    const double time = estimate(choice, shape);
    if (time < best_time) {
      best_time = time;
      best = choice;
    }
  }
  return best;
}

}  // namespace tutti
