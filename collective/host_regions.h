#pragma once

#include "collective/setup_steps.h"

namespace tutti {

// Both are collective, and fill in `region`.

// Shared memory, mapped by every rank if all are on one host. Throws `invalid_argument` on all
// ranks if one of them cannot allocate `region.bytes`.
void allocate_host(const SetupSteps& steps, Region& region);

// The user's own memory, which only threads of one process can reach.
void register_host(const SetupSteps& steps, Region& region);

}  // namespace tutti
