#pragma once

// The PCI topology from hwloc, used to pair each NIC with its nearest GPU.

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

struct hwloc_topology;
struct hwloc_obj;

namespace tutti {

// The PCI tree of one machine. Devices are named by bus ID, as in "0000:3b:00.0".
class Topology {
 public:
  struct Nic {
    std::string name;
    std::string bus_id;
    bool rdma;
  };
  // The distance to or from a device that is not in the tree.
  static constexpr int kUnknown = 1000;
  static constexpr int kBetweenSockets = 100;

  static const Topology& of_this_host();
  // Reads the output of `lstopo file.xml`. Throws `invalid_argument` if it cannot.
  static Topology from_file(const std::string& path);

  // The bus IDs of the NVIDIA GPUs, in ascending order.
  std::vector<std::string> gpus() const;
  std::vector<Nic> nics() const;
  // Empty for an interface with no PCI device, such as loopback or veth.
  std::string bus_id_of(const std::string& interface) const;

  // The hops between two devices, plus kBetweenSockets if they are on different CPU sockets.
  int distance(const std::string& a, const std::string& b) const;
  // Whether traffic between two devices turns round in a PCIe switch, before it reaches a CPU.
  bool share_a_switch(const std::string& a, const std::string& b) const;
  // Whether an export says that NVLink joins two GPUs, directly or through switches. This host's
  // topology leaves NVLink out.
  bool are_joined_by_nvlink(const std::string& a, const std::string& b) const;
  // Asks that pages not yet touched come from the device's NUMA node.
  void place_near(const std::string& bus_id, void* memory, size_t bytes) const;

 private:
  Topology();
  bool load();
  hwloc_obj* find(const std::string& bus_id) const;

  std::unique_ptr<hwloc_topology, void (*)(hwloc_topology*)> tree_;
};

// The indices of the `gpus` nearest to `nic`. All of them if the NIC is not in the tree.
std::vector<int> closest_gpus(const Topology& topology, const std::string& nic,
                              const std::vector<std::string>& gpus);

// For each NIC, the index of the GPU to send its traffic from. Ties are broken so that NICs take
// different GPUs, and the ranks of a host start at different ones.
std::vector<int> choose_nic_gpus(const Topology& topology, const std::vector<std::string>& nics,
                                 const std::vector<std::string>& gpus, int local_rank);

}  // namespace tutti
