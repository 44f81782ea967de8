#pragma once

// Predicts a collective's time on a described network, for `tutti-bench --simulate`. Unlike the
// cost model's formulas, it steps through the real schedules.

#include "collective/schedules/cost_model.h"

namespace tutti {

struct Simulated {
  double microseconds = 0;
  // There were too many steps to simulate, so a sample of ranks ran against peers that are never
  // late.
  bool sampled = false;
};

// In the simulated network, each rank has its own link to a non-blocking switch.
Simulated simulate(const AlgorithmChoice& choice, const CollShape& shape, const Costs& costs);

}  // namespace tutti
