#pragma once

// Whether a rank that has left is why a call waits. It may as well have finished its part, which
// must cost the others nothing. Pure functions.

#include "collective/health/health.h"
#include "collective/health/notice.h"

namespace tutti {

// From what this `rank` knows by itself. `call` is the one that waits, unless a send or receive
// does.
std::optional<Error> blame_the_departed(const std::vector<Witness>& ranks, int rank,
                                        const Stall& stall, const std::optional<Call>& call,
                                        Deadline now);

// After a census: a lost rank cannot have finished a `call` that needs a rank that is yet to make
// it.
std::optional<Error> blame_an_early_exit(const std::vector<Witness>& ranks, int rank,
                                         const Call& call);

std::vector<int> lost_ranks(const std::vector<Witness>& ranks);

}  // namespace tutti
