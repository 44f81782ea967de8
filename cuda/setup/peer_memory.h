#pragma once

#include "cuda/routes/route.h"

namespace tutti::cuda {

// Both are collective, and fill in `region`. With `map_peers`, the ranks try to map each other's.

// Throws `invalid_argument` on all ranks if one of them cannot have `region.bytes`.
void allocate_region(const SetupContext& setup, bool map_peers, Region& region);

// Where some rank's memory cannot be shared, `region.peer_data` stays empty, and it is used as
// ordinary memory.
void register_region(const SetupContext& setup, bool map_peers, Region& region);

}  // namespace tutti::cuda
