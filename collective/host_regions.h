#pragma once

#include "collective/host_comm.h"

namespace tutti {

// Both are collective, and fill in `region`.

// Shared memory, mapped by every rank if all are on one host. Throws `invalid_argument` on all
// ranks if one of them cannot have `region.bytes`.
void allocate_host(HostComm& host_comm, const Call& call, Region& region);

// The user's own memory, which only threads of one process can reach.
void register_host(HostComm& host_comm, const Call& call, Region& region);

}  // namespace tutti
