#include "collective/cores.h"

#include <sched.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <string>

#include "core/error.h"

namespace tutti {
namespace {

// The most that Linux can be built for. A cpu_set_t holds 1,024, and is refused on larger machines.
constexpr size_t kMaxCores = 8192;

double count_bits(const std::vector<uint64_t>& words) {
  int count = 0;
  for (const uint64_t word : words) count += std::popcount(word);
  return count;
}

}  // namespace

CpuLimits CpuLimits::of_this_thread() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::vector<uint64_t> affinity(kMaxCores / 64);
  checked(sched_getaffinity(0, kMaxCores / 8, reinterpret_cast<cpu_set_t*>(affinity.data())),
          "read the thread's CPU affinity");
  while (affinity.back() == 0) affinity.pop_back();
  return {std::hash<std::string>()(boot), std::move(affinity), read_cpu_quotas()};
}

double count_cores_of(int rank, std::span<const CpuLimits> ranks) {
  const CpuLimits& own = ranks[rank];
  std::vector<uint64_t> all_cores;
  int ranks_on_machine = 0;
  std::vector<int> ranks_in_quota(own.quotas.size());
  for (const CpuLimits& other : ranks) {
    if (other.machine != own.machine) continue;
    ++ranks_on_machine;
    all_cores.resize(std::max(all_cores.size(), other.affinity.size()));
    for (size_t i = 0; i < other.affinity.size(); ++i) all_cores[i] |= other.affinity[i];
    for (size_t i = 0; i < own.quotas.size(); ++i) {
      for (const CpuQuota& quota : other.quotas)
        ranks_in_quota[i] += quota.cgroup == own.quotas[i].cgroup ? 1 : 0;
    }
  }
  double cores = std::min(count_bits(own.affinity), count_bits(all_cores) / ranks_on_machine);
  for (size_t i = 0; i < own.quotas.size(); ++i)
    cores = std::min(cores, own.quotas[i].cores / ranks_in_quota[i]);
  return cores;
}

}  // namespace tutti
