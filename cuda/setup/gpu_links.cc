#include "cuda/setup/gpu_links.h"

#include <array>

#include "core/shared_library.h"
#include "transport/topology/topology.h"

namespace tutti::cuda {
namespace {

// The functions are declared here, since nvml.h is not in every toolkit. Each returns 0 on success.
struct Nvml {
  static constexpr int kNvlinkCapability = 2;

  SharedLibrary library{"libnvidia-ml.so.1", "finding NVLink"};
  int (*find_device)(const char*, void**) =
      library.find<int(const char*, void**)>("nvmlDeviceGetHandleByPciBusId_v2");
  int (*get_p2p_status)(void*, void*, int, int*) =
      library.find<int(void*, void*, int, int*)>("nvmlDeviceGetP2PStatus");
  bool works = library.find<int()>("nvmlInit_v2")() == 0;
};

}  // namespace

const char* describe_link(GpuLink link) {
  return std::array{"one GPU", "NVLink", "one PCIe switch", "PCIe through a CPU", "no peer access"}
      .at(static_cast<size_t>(link));
}

bool are_joined_by_nvlink(const std::string& bus_id, const std::string& other) try {
  static const Nvml nvml;
  void* first = nullptr;
  void* second = nullptr;
  int status = -1;
  return nvml.works && nvml.find_device(bus_id.c_str(), &first) == 0 &&
         nvml.find_device(other.c_str(), &second) == 0 &&
         nvml.get_p2p_status(first, second, Nvml::kNvlinkCapability, &status) == 0 && status == 0;
} catch (const Error&) {
  return false;
}

GpuLink find_pcie_link(const Topology& topology, const std::string& bus_id,
                       const std::string& other) {
  return topology.share_a_switch(bus_id, other) ? GpuLink::pcie_switch : GpuLink::through_cpu;
}

}  // namespace tutti::cuda
