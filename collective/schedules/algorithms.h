#pragma once

// The collective algorithms, as pure functions from a rank and a CollShape to a Schedule.
// docs/algorithms.md gives their rounds and bytes.

#include <span>

#include "collective/schedules/schedule.h"
#include "core/settings.h"

namespace tutti {

struct AlgorithmChoice {
  Algorithm algorithm = Algorithm::ring;
  int base = 4;               // The radix of a bcube.
  size_t pipeline_bytes = 0;  // The chunk size within a pipelined tree or chain.
};

// The algorithms that can run `shape`. With `in_rank_order`, only those in which one rank reduces
// all inputs of an element at once, in rank order, which makes the result reproducible.
std::span<const Algorithm> algorithms_for(const CollShape& shape, bool in_rank_order);

// A large call runs as one schedule for each chunk, which bounds the scratch memory. Returns how
// many bytes of each part a chunk covers.
size_t chunk_bytes_of(const AlgorithmChoice& choice, const CollShape& shape);

// Overwrites `schedule` with the steps of `rank`. Ranges are offsets in the whole vector, with its
// parts laid out as in `shape`. In gather, scatter and alltoall they are offsets in the input for
// sends, and in the output for receives.
void build_schedule(Schedule& schedule, const AlgorithmChoice& choice, const CollShape& shape,
                    int rank);

}  // namespace tutti
