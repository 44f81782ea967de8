#include "core/cgroup.h"

#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <sstream>
#include <string>

#include "core/hash.h"

namespace tutti {
namespace {

using std::filesystem::path;

constexpr uint64_t kUnlimited = UINT64_MAX / 2;  // Two of these can be added.

bool lists(const std::string& commas, const std::string& word) {
  return (',' + commas + ',').find(',' + word + ',') != std::string::npos;
}

// The process's cgroup for one controller. A controller that no hierarchy of version 1 has is in
// that of version 2, whose line names none.
struct OwnCgroup {
  path name;
  bool is_version_1 = false;
};

OwnCgroup find_own_cgroup(const path& process, const std::string& controller) {
  OwnCgroup own;
  std::ifstream file(process / "cgroup");
  for (std::string id, controllers, name; std::getline(file, id, ':') &&
                                          std::getline(file, controllers, ':') &&
                                          std::getline(file, name);) {
    if (lists(controllers, controller)) return {name, true};
    if (controllers.empty()) own.name = name;
  }
  return own;
}

// The folders of that cgroup and of its ancestors, as far as they are mounted.
std::vector<path> find_cgroup_folders(const path& process, const std::string& controller) {
  const OwnCgroup own = find_own_cgroup(process, controller);
  std::ifstream file(process / "mountinfo");
  for (std::string line; std::getline(file, line);) {
    std::string skipped, root, mount_point, type, options;
    std::istringstream fields(line);
    fields >> skipped >> skipped >> skipped >> root >> mount_point;
    while (fields >> skipped && skipped != "-") continue;
    fields >> type >> skipped >> options;
    if (own.is_version_1 ? type != "cgroup" || !lists(options, controller) : type != "cgroup2")
      continue;
    // A container may have only its own part of the hierarchy mounted.
    const path below = own.name.lexically_relative(root);
    if (below.empty() || *below.begin() == "..") continue;
    std::vector<path> folders{mount_point};
    for (const path& step : below) {
      if (step != ".") folders.push_back(folders.back() / step);
    }
    return folders;
  }
  return {};
}

// A missing file, "max" and -1 all mean no limit.
uint64_t read_limit(const path& file) {
  int64_t number = -1;
  return std::ifstream(file) >> number && number >= 0 ? number : kUnlimited;
}

}  // namespace

std::vector<CpuQuota> read_cpu_quotas(const path& process) {
  std::vector<CpuQuota> quotas;
  for (const path& folder : find_cgroup_folders(process, "cpu")) {
    double quota = 0;
    double period = 0;
    std::ifstream(folder / "cpu.max") >> quota >> period;
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
    struct stat status {};
    if (quota > 0 && period > 0 && stat(folder.c_str(), &status) == 0)
      quotas.push_back({mix(status.st_dev, status.st_ino), quota / period});
  }
  return quotas;
}

std::optional<uint64_t> read_memory_limit(uint64_t swap, const path& process) {
  uint64_t memory = kUnlimited;
  uint64_t with_swap = kUnlimited;
  for (const path& folder : find_cgroup_folders(process, "memory")) {
    memory = std::min(
        {memory, read_limit(folder / "memory.max"), read_limit(folder / "memory.limit_in_bytes")});
    swap = std::min(swap, read_limit(folder / "memory.swap.max"));
    with_swap = std::min(with_swap, read_limit(folder / "memory.memsw.limit_in_bytes"));
  }
  if (memory == kUnlimited) return std::nullopt;
  return std::min(memory + swap, with_swap);
}

}  // namespace tutti
