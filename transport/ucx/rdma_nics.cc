#include "transport/ucx/rdma_nics.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <fstream>

#include "core/error.h"
#include "transport/sockets/interfaces.h"

namespace tutti {
namespace {

using SysPath = std::filesystem::path;

std::vector<SysPath> sorted_entries(const SysPath& directory) {
  std::error_code absent;
  std::vector<SysPath> entries(std::filesystem::directory_iterator(directory, absent), {});
  std::sort(entries.begin(), entries.end());
  return entries;
}

// Empty if the file is missing or cannot be read.
std::string read_attribute(const SysPath& file) {
  std::string line;
  std::ifstream stream(file);
  std::getline(stream, line);
  return line;
}

std::string link_target_name(const SysPath& link) {
  std::error_code absent;
  return std::filesystem::read_symlink(link, absent).filename();
}

// A container may show a device in /sys, and lack its node or the right to open it.
std::string why_node_is_closed(const SysPath& root, const std::string& device) {
  for (const SysPath& entry : sorted_entries(root / "sys/class/infiniband_verbs")) {
    if (read_attribute(entry / "ibdev") != device) continue;
    const SysPath node = root / "dev/infiniband" / entry.filename();
    const Descriptor opened =
        Descriptor::open([&] { return open(node.c_str(), O_RDWR | O_CLOEXEC); });
    if (opened) return {};
    const std::string reason = std::generic_category().message(errno);
    return fmt::format("cannot open {}: {}", node.string(), reason);
  }
  return "it has no uverbs device: load the module ib_uverbs";
}

// RoCE names an interface for each address, VLANs and bonds included. IP over InfiniBand hangs its
// interfaces on the PCI device, and counts ports from 0.
std::vector<std::string> interfaces_on(const SysPath& device, const SysPath& port) {
  std::vector<std::string> names;
  for (const SysPath& entry : sorted_entries(port / "gid_attrs/ndevs"))
    names.push_back(read_attribute(entry));
  const std::string index = std::to_string(std::strtol(port.filename().c_str(), nullptr, 10) - 1);
  for (const SysPath& entry : sorted_entries(device / "device/net")) {
    if (read_attribute(entry / "dev_port") == index) names.push_back(entry.filename());
  }
  std::erase(names, "");
  std::sort(names.begin(), names.end());
  names.erase(std::unique(names.begin(), names.end()), names.end());
  return names;
}

RdmaNic read_rdma_nic(const SysPath& root, const SysPath& device, const SysPath& port) {
  RdmaNic nic{device.filename().string() + ":" + port.filename().string()};
  if (link_target_name(device / "device/subsystem") == "pci")
    nic.bus_id = link_target_name(device / "device");
  nic.interfaces = interfaces_on(device, port);
  nic.gigabits = std::strtod(read_attribute(port / "rate").c_str(), nullptr);
  nic.is_infiniband = read_attribute(port / "link_layer") == "InfiniBand";
  nic.has_events = link_target_name(device / "device/driver") != "efa";
  const std::string state = read_attribute(port / "state");  // As in "4: ACTIVE".
  nic.problem = state.ends_with(" ACTIVE")
                    ? why_node_is_closed(root, device.filename())
                    : "its port is " + state.substr(state.rfind(' ') + 1) + ", not ACTIVE";
  return nic;
}

std::vector<RdmaNic> nics_of_interfaces(const std::vector<RdmaNic>& all,
                                        const std::vector<std::string>& named) {
  std::vector<RdmaNic> found;
  for (const std::string& interface : named) {
    const auto nic = std::find_if(all.begin(), all.end(), [&](const RdmaNic& one) {
      return std::count(one.interfaces.begin(), one.interfaces.end(), interface) > 0;
    });
    if (nic != all.end()) found.push_back(*nic);
  }
  if (found.empty()) fail(ErrorCode::unsupported, "TUTTI_INTERFACE names no RDMA NIC's interface");
  return found;
}

}  // namespace

bool has_rdma_device() { return !sorted_entries("/sys/class/infiniband").empty(); }

std::vector<RdmaNic> list_rdma_nics(const std::filesystem::path& root) {
  std::vector<RdmaNic> nics;
  for (const SysPath& device : sorted_entries(root / "sys/class/infiniband")) {
    for (const SysPath& port : sorted_entries(device / "ports"))
      nics.push_back(read_rdma_nic(root, device, port));
  }
  return nics;
}

bool has_usable_rdma_nic() {
  const std::vector<RdmaNic> nics = list_rdma_nics();
  return std::any_of(nics.begin(), nics.end(), [](auto& nic) { return nic.problem.empty(); });
}

std::vector<RdmaNic> choose_rdma_nics(std::vector<RdmaNic> all,
                                      const std::vector<std::string>& named) {
  if (all.empty()) fail(ErrorCode::unsupported, "no RDMA device has a port");
  if (!named.empty()) all = nics_of_interfaces(all, named);
  const RdmaNic first = all[0];
  std::erase_if(all, [](const RdmaNic& nic) { return !nic.problem.empty(); });
  if (all.empty()) fail(ErrorCode::unsupported, "{}: {}", first.name, first.problem);
  if (!named.empty()) return all;

  // A slower NIC would delay the whole call. Beside InfiniBand, Ethernet is usually for storage.
  const auto merit = [](const RdmaNic& nic) { return std::pair(nic.gigabits, nic.is_infiniband); };
  auto best = merit(all[0]);
  for (const RdmaNic& nic : all) best = std::max(best, merit(nic));
  std::erase_if(all, [&](const RdmaNic& nic) { return merit(nic) < best; });
  if (all.size() > kMaxNics) all.resize(kMaxNics);
  return all;
}

size_t lockable_bytes() {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if (limit.rlim_cur == RLIM_INFINITY) return SIZE_MAX;
  // CAP_IPC_LOCK lifts the limit, but not from within a user namespace. So ask the kernel, with a
  // lock on pages that are never touched.
  const size_t beyond = limit.rlim_cur + getpagesize();
  void* pages = mmap(nullptr, beyond, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return limit.rlim_cur;
  const bool is_exempt = mlock2(pages, beyond, MLOCK_ONFAULT) == 0;
  munmap(pages, beyond);
  return is_exempt ? SIZE_MAX : limit.rlim_cur;
}

}  // namespace tutti
