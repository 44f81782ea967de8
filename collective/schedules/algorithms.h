#pragma once

// Algorithms, as pure functions from a rank and a geometry to a schedule. docs/algorithms.md gives
// their steps and bytes.

#include <span>

#include "collective/schedules/schedule.h"
#include "core/settings.h"

namespace tutti {

struct AlgorithmChoice {
  Algorithm algorithm = Algorithm::ring;
  int base = 4;               // Of a bcube.
  size_t pipeline_bytes = 0;  // Of a pipelined tree or chain, in bytes.
};

// The algorithms that can run `shape`. With `in_rank_order`, only those whose reduction is one
// fold over all ranks.
std::span<const Algorithm> algorithms_for(const CollShape& shape, bool in_rank_order);

// How many bytes of each part one schedule takes, which bounds the scratch memory.
size_t chunk_bytes_of(const AlgorithmChoice& choice, const CollShape& shape);

// Replaces `schedule`. It works on the whole vector, in which parts lie where the geometry
// says. But gather, scatter and alltoall send from the input and receive into the output.
void build_schedule(Schedule& schedule, const AlgorithmChoice& choice, const CollShape& shape,
                    int rank);

}  // namespace tutti
