#pragma once

// The limits that control groups put on this process, as in a container or a Slurm step. Neither
// the affinity mask nor sysinfo(2) shows them. Both versions of cgroups are read.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

namespace tutti {

// Processor time that all processes of one cgroup share.
struct CpuQuota {
  uint64_t cgroup = 0;  // The same for all of them, in whichever container.
  double cores = 0;
};

// Those of the process's cgroup and of its ancestors. `process` is its folder in /proc.
std::vector<CpuQuota> read_cpu_quotas(const std::filesystem::path& process = "/proc/self");

// The most memory that the process can hold, with what it may use of the host's `swap` bytes.
std::optional<uint64_t> read_memory_limit(uint64_t swap,
                                          const std::filesystem::path& process = "/proc/self");

}  // namespace tutti
