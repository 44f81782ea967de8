#pragma once

// Chooses an algorithm for a call, with a latency-bandwidth (alpha-beta) model of the network.

#include "collective/schedules/algorithms.h"

namespace tutti {

// A network's costs, in microseconds. The defaults suit TCP over loopback.
struct Costs {
  double latency = 5;         // Per round.
  double message = 8;         // Per message: a rank's own time to send and receive it.
  double byte = 1 / 3000.0;   // Per byte on the wire, in both directions at once.
  double reduced = 1 / 12e3;  // Per received byte that is reduced.
  // The fraction by which each further peer in a round slows every byte, as their flows collide.
  double congestion = 0.01;
};

// The time that the busiest rank takes, in microseconds.
double estimate(const AlgorithmChoice& choice, const CollShape& shape, const Costs& costs = {});

// The tuned or forced algorithm if it can run `shape`, else the cheapest that can.
AlgorithmChoice choose_algorithm(const CollShape& shape, const Settings& settings,
                                 bool in_rank_order, Algorithm tuned = Algorithm::automatic);

}  // namespace tutti
