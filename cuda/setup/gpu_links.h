#pragma once

// What joins two GPUs of a host. It needs no CUDA.

#include <cstdint>
#include <string>

namespace tutti {
class Topology;
}

namespace tutti::cuda {

// From best to worst.
enum class GpuLink : uint8_t {
  same_gpu,
  nvlink,
  pcie_switch,
  through_cpu,  // Or a way that nothing tells of.
  none,         // No peer access.
};

const char* describe_link(GpuLink link);

// Asks NVML, which also sees the GPUs that CUDA_VISIBLE_DEVICES hides. False without NVML.
bool are_joined_by_nvlink(const std::string& bus_id, const std::string& other);

// The link that PCIe gives two GPUs with peer access.
GpuLink find_pcie_link(const Topology& topology, const std::string& bus_id,
                       const std::string& other);

}  // namespace tutti::cuda
