#pragma once

// Lists this host's RDMA NICs from sysfs, and chooses those that carry the traffic. Needs no UCX.

#include <filesystem>
#include <string>
#include <vector>

namespace tutti {

// One port of an RDMA device.
struct RdmaNic {
  std::string name;                       // As UCX spells it: "mlx5_0:1".
  std::string bus_id{};                   // Empty for a software device.
  std::vector<std::string> interfaces{};  // The network interfaces on this port.
  double gigabits = 0;
  bool is_infiniband = false;
  bool has_events = true;  // Whether a completion can wake a sleeping thread. On EFA it cannot.
  std::string problem{};   // Why this process cannot use it. Empty if it can.
};

// Whether the kernel lists any RDMA device, usable or not. It opens none.
bool has_rdma_device();

// In order of name. `root` holds sys/ and dev/.
std::vector<RdmaNic> list_rdma_nics(const std::filesystem::path& root = "/");

// Whether some port is active, and this process may open its device.
bool has_usable_rdma_nic();

// Picks the usable NICs of the `named` interfaces (TUTTI_INTERFACE), or else the fastest. Throws
// `unsupported`, with the reason, if there is none.
std::vector<RdmaNic> choose_rdma_nics(std::vector<RdmaNic> all,
                                      const std::vector<std::string>& named);

// How much memory this process may lock, and so register with a NIC. SIZE_MAX if there is no limit.
size_t lockable_bytes();

}  // namespace tutti
