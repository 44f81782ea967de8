#include "collective/schedules/cost_model.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/thresholds.h"

namespace tutti {

namespace {

double estimate_window(const Recipe& recipe, const Geometry& geometry, const Costs& costs) {
  const double ranks = geometry.ranks;
  const auto bytes = static_cast<double>(geometry.whole_bytes());
  const double share = bytes / ranks;
  const double levels = std::ceil(std::log2(ranks));
  const auto chunk = static_cast<double>(recipe.chunk);
  // A round in which a rank trades `each` bytes with every one of `peers`.
  const auto round = [&](double peers, double each, bool reduces) {
    const double per_byte = costs.byte * (1 + costs.congestion * std::min(peers - 1, 50.0)) +
                            (reduces ? costs.reduced : 0);
    return costs.latency + peers * (costs.message + each * per_byte);
  };
  // Levels of a grid with sides of `base`, and the two rounds of the ranks beyond it.
  const auto on_grid = [&](int base, auto level) {
    double time = 0;
    int core = 1;
    for (int side = std::min(base, geometry.ranks); side > 1;
         side = std::min(base, geometry.ranks / core)) {
      core *= side;
      time += level(side - 1, bytes / core);
    }
    return time + (core < geometry.ranks ? round(1, bytes, true) + round(1, bytes, false) : 0);
  };
  const auto there_and_back = [&](double peers, double each) {
    return round(peers, each, true) + round(peers, each, false);
  };
  const bool reduces = geometry.reduces();
  const bool spreads = geometry.to != Party::owner;

  switch (recipe.algorithm) {
    case Algorithm::ring: {
      const double back = geometry.to == Party::root ? round(ranks - 1, share, false)
                                                     : (ranks - 1) * round(1, share, false);
      return (reduces ? (ranks - 1) * round(1, share, true) : 0) + (spreads ? back : 0);
    }
    case Algorithm::recursive_doubling:
      return on_grid(2, [&](double, double) { return round(1, bytes, true); });
    case Algorithm::halving_doubling:
      return on_grid(2, there_and_back);
    case Algorithm::bcube:
      return on_grid(recipe.base, there_and_back);
    case Algorithm::tree:
      return (std::ceil(bytes / 2 / chunk) + 2 * std::floor(std::log2(ranks)) - 1) *
             round(4, std::min(chunk, bytes / 2), true);
    case Algorithm::binomial:
      return levels * round(1, bytes, reduces);
    case Algorithm::chain:
      return (std::ceil(bytes / chunk) + ranks - 2) * round(1, std::min(chunk, bytes), false);
    case Algorithm::scatter_allgather:
      return round(ranks - 1, share, false) + (ranks - 1) * round(1, share, false);
    case Algorithm::one_shot:
      return round(ranks - 1, bytes, true);
    default:
      if (geometry.has_parts()) return round(ranks - 1, share, reduces);
      return reduces ? there_and_back(ranks - 1, share) : round(ranks - 1, bytes, false);
  }
}

}  // namespace

double estimate(const Recipe& recipe, const Geometry& geometry, const Costs& costs) {
  const size_t piece = window_for(recipe, geometry);
  const size_t whole = geometry.bytes / piece;
  const auto time_of = [&](size_t at) {
    return at < geometry.bytes ? estimate_window(recipe, geometry.window(at, piece), costs) : 0;
  };
  return time_of(whole * piece) + (whole > 0 ? static_cast<double>(whole) * time_of(0) : 0);
}

Recipe choose_recipe(const Geometry& geometry, const Settings& settings, bool in_rank_order,
                     Algorithm tuned) {
  const Algorithm wanted = tuned != Algorithm::automatic ? tuned : settings.algorithm;
  Recipe best;
  double least = std::numeric_limits<double>::infinity();
  for (const Algorithm algorithm : algorithms_for(geometry, in_rank_order)) {
    const Recipe recipe{algorithm, settings.bcube_base, tuning.pipeline_bytes};
    if (algorithm == wanted) return recipe;
    const double time = estimate(recipe, geometry);
    if (time < least) {
      least = time;
      best = recipe;
    }
  }
  return best;
}

}  // namespace tutti
