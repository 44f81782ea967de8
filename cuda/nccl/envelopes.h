#pragma once

#include "collective/p2p/p2p_engine.h"

namespace tutti::cuda {

// NCCL pairs sends and receives by their order alone. So for each of its messages, a host message
// carries the envelope, which is the count, type and tag, and the receiver compares it with its
// own.
//
// Throws `mismatch`. `ops` are only read for their envelopes.
void compare_envelopes(P2pEngine& host_p2p, const Call& call, std::span<const P2pOp> ops, int tag,
                       int rank);

}  // namespace tutti::cuda
