#pragma once

#include "collective/schedules/algorithms.h"

namespace tutti {

// A network, in microseconds.
struct Costs {
  double latency = 5;         // Of a round.
  double message = 8;         // What sending and receiving one message takes of a rank's time.
  double byte = 1 / 3000.0;   // On the wire, in each direction at once.
  double reduced = 1 / 12e3;  // To fold one received byte.
  // How much each further peer in a round slows the bytes: their flows collide.
  double congestion = 0.01;
};

// The time that the busiest rank takes.
double estimate(const AlgorithmChoice& choice, const CollShape& shape, const Costs& costs = {});

// The tuned or forced algorithm if it can run `shape`, else the cheapest that can.
AlgorithmChoice choose_algorithm(const CollShape& shape, const Settings& settings,
                                 bool in_rank_order, Algorithm tuned = Algorithm::automatic);

}  // namespace tutti
