#pragma once

// Algorithms, as pure functions from a rank and a geometry to a schedule. docs/algorithms.md gives
// their steps and bytes.

#include <span>

#include "collective/schedules/schedule.h"
#include "core/settings.h"

namespace tutti {

struct Recipe {
  Algorithm algorithm = Algorithm::ring;
  int base = 4;      // Of a bcube.
  size_t chunk = 0;  // Of a pipelined tree or chain, in bytes.
};

// The algorithms that can run `geometry`. With `in_rank_order`, only those whose reduction is one
// fold over all ranks.
std::span<const Algorithm> algorithms_for(const Geometry& geometry, bool in_rank_order);

// How many bytes of each part one schedule takes, which bounds the scratch memory.
size_t window_for(const Recipe& recipe, const Geometry& geometry);

// Replaces `schedule`. It works on the whole vector, in which parts lie where the geometry
// says. But gather, scatter and alltoall send from the input and receive into the output.
void build_schedule(Schedule& schedule, const Recipe& recipe, const Geometry& geometry, int rank);

}  // namespace tutti
