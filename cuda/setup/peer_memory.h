#pragma once

#include "cuda/routes/route.h"

namespace tutti::cuda {

// Both are collective, and fill in `region`. With `reach`, the ranks try to map each other's.

// Throws `invalid_argument` on all ranks if one of them cannot have `region.bytes`.
void allocate_region(const SetupContext& setup, bool reach, Region& region);

// Where some rank's memory cannot be shared, the region has no views, and is used as ordinary
// memory.
void register_region(const SetupContext& setup, bool reach, Region& region);

}  // namespace tutti::cuda
