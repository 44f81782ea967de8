#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

struct hwloc_topology;
struct hwloc_obj;

namespace tutti {

// The PCI tree of one machine. Devices go by bus ID, as in "0000:3b:00.0".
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
  // From `lstopo file.xml`. Throws `invalid_argument` if it cannot be read.
  static Topology from_file(const std::string& path);

  // NVIDIA's, in bus order.
  std::vector<std::string> gpus() const;
  std::vector<Nic> nics() const;
  // Empty for an interface with no PCI device, such as loopback or veth.
  std::string bus_id_of(const std::string& interface) const;

  // The links on the path between two devices; a path between sockets counts kBetweenSockets more.
  int distance(const std::string& a, const std::string& b) const;
  // Asks that pages not yet touched come from the device's NUMA node.
  void place_near(const std::string& bus_id, void* memory, size_t bytes) const;

 private:
  Topology();
  bool load();
  hwloc_obj* find(const std::string& bus_id) const;

  std::unique_ptr<hwloc_topology, void (*)(hwloc_topology*)> tree_;
};

// The indices of the `gpus` nearest to `nic`. All of them where nothing is known.
std::vector<int> closest_gpus(const Topology& topology, const std::string& nic,
                              const std::vector<std::string>& gpus);

// For each NIC, the index of the GPU that its traffic leaves from. Among equals, NICs take
// different GPUs, and ranks of one host start at different ones.
std::vector<int> choose_nic_gpus(const Topology& topology, const std::vector<std::string>& nics,
                                 const std::vector<std::string>& gpus, int local_rank);

}  // namespace tutti
