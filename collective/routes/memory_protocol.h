#pragma once

// Which protocol a call takes on the `memory` route. docs/algorithms.md describes them.

#include "collective/plan.h"
#include "core/thresholds.h"

namespace tutti {

enum class MemoryProtocol : uint8_t { alltoallv, zero_copy, one_shot, pairwise, two_shot };

// These are pure functions, whose result is the same on all ranks. `forced` is the user's
// algorithm.

inline bool suits_two_shots(const Plan& plan, Algorithm forced, const Thresholds& limits) {
  // Shards only help where every rank would otherwise reduce the whole vector.
  if (!plan.reduces() || plan.has_parts() || forced == Algorithm::one_shot) return false;
  if (forced == Algorithm::two_shot) return true;
  return plan.to == Role::root ? plan.bytes * (plan.ranks - 1) > limits.one_shot_root_bytes
                               : plan.bytes * plan.ranks > limits.one_shot_bytes;
}

inline bool suits_pairwise(const Plan& plan, Algorithm forced, const Thresholds& limits) {
  if (plan.from == Role::root || plan.to == Role::root || plan.bytes < limits.pairwise_bytes)
    return false;
  if (plan.to == Role::owner) return true;
  if (plan.ranks != 2) return false;
  if (!plan.reduces() || forced == Algorithm::one_shot) return true;
  return forced != Algorithm::two_shot && plan.bytes <= limits.pairwise_allreduce_bytes;
}

inline MemoryProtocol choose_memory_protocol(const Plan& plan, Algorithm forced,
                                             const Thresholds& limits) {
  if (plan.is_alltoallv()) return MemoryProtocol::alltoallv;
  if (plan.is_zero_copy() && plan.bytes >= limits.host_zero_copy_bytes)
    return MemoryProtocol::zero_copy;
  if (suits_pairwise(plan, forced, limits)) return MemoryProtocol::pairwise;
  return suits_two_shots(plan, forced, limits) ? MemoryProtocol::two_shot
                                               : MemoryProtocol::one_shot;
}

}  // namespace tutti
