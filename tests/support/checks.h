#pragma once

// Checks that any route must pass. Each is collective.

#include "tests/support/scenario.h"

namespace tutti::test {

void check_random_scenarios(Communicator& comm, Arena& arena, uint64_t seed, int count,
                            size_t max_bytes, bool exact_values);
void check_every_reduction(Communicator& comm, Arena& arena, size_t count, bool exact_values);
// Empty calls, awkward counts, and the average of 1, 2 and 6.
void check_edge_values(Communicator& comm, Arena& arena, size_t large_prime, bool exact_values);
// Many calls of changing size and data, with no wait in between. One rank stalls now and then.
void check_back_to_back(Communicator& comm, Arena& arena, int calls);
void check_replicas(Communicator& comm, Arena& arena, int replicas, size_t count,
                    DataType type = DataType::i32);
// Exchanges of many messages with all ranks, and alltoallv with uneven counts, in place and not.
void check_messages(Communicator& comm, Arena& arena, int rounds, size_t max_count);
// Averages of the largest and smallest values of each floating-point type, in place.
void check_extreme_averages(Communicator& comm, Arena& arena, size_t count, int replicas = 1,
                            bool keeps_tiny = true);
void check_batch(Communicator& comm, Arena& arena, int buffers, size_t max_count);

}  // namespace tutti::test
