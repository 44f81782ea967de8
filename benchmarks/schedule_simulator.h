#pragma once

#include "collective/schedules/cost_model.h"

namespace tutti {

struct Simulated {
  double microseconds = 0;
  // With too many steps to play them all, a few ranks ran theirs against peers that are never late.
  bool sampled = false;
};

// Plays every rank's schedule on a network in which each has a link of its own to a switch that
// never blocks.
Simulated simulate(const AlgorithmChoice& choice, const CollShape& shape, const Costs& costs);

}  // namespace tutti
