#pragma once

// How many cores each rank can count on. That decides whether it spins, and how many stripes it
// starts.

#include <span>

#include "core/cgroup.h"

namespace tutti {

// What limits one rank's processor time. Ranks exchange these at the rendezvous.
struct CpuLimits {
  uint64_t machine = 0;            // The same in all containers on one kernel.
  std::vector<uint64_t> affinity;  // One bit for each core.
  std::vector<CpuQuota> quotas{};

  static CpuLimits of_this_thread();

  template <class Archive>
  void fields(Archive& archive) {
    archive(machine, affinity, quotas);
  }
};

// The rank's share of the cores and quotas that it has in common with other ranks. Below 1, they
// are oversubscribed.
double count_cores_of(int rank, std::span<const CpuLimits> ranks);

}  // namespace tutti
