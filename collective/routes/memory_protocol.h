#pragma once

// Which protocol a call takes on the `memory` route. docs/algorithms.md describes them.

#include "collective/plan.h"
#include "core/thresholds.h"

namespace tutti {

enum class MemoryProtocol : uint8_t { alltoallv, zero_copy, one_shot, two_shot };

// A pure function, whose result is the same on all ranks. `forced` is the user's algorithm.
inline MemoryProtocol choose_memory_protocol(const Plan& plan, Algorithm forced,
                                             const Thresholds& limits) {
  if (plan.is_alltoallv()) return MemoryProtocol::alltoallv;
  if (plan.is_zero_copy() && plan.bytes >= limits.host_zero_copy_bytes)
    return MemoryProtocol::zero_copy;
  // Shards only help where every rank would otherwise reduce the whole vector.
  if (!plan.reduces() || plan.has_parts() || forced == Algorithm::one_shot)
    return MemoryProtocol::one_shot;
  if (forced == Algorithm::two_shot) return MemoryProtocol::two_shot;
  const bool is_large = plan.to == Role::root
                            ? plan.bytes * (plan.ranks - 1) > limits.one_shot_root_bytes
                            : plan.bytes * plan.ranks > limits.one_shot_bytes;
  return is_large ? MemoryProtocol::two_shot : MemoryProtocol::one_shot;
}

}  // namespace tutti
