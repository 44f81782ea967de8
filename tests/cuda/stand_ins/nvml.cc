// Stands in for NVML on the virtual GPUs. VIRTUAL_NVLINK says whether NVLink joins them.

#include <cstdlib>

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int nvmlInit_v2() { return 0; }

int nvmlDeviceGetHandleByPciBusId_v2(const char* /*bus_id*/, void** device) {
  *device = nullptr;
  return 0;
}

int nvmlDeviceGetP2PStatus(void* /*device*/, void* /*peer*/, int capability, int* status) {
  constexpr int kNvlink = 2;
  constexpr int kNotSupported = 5;
  const char* has_nvlink = std::getenv("VIRTUAL_NVLINK");  // NOLINT(concurrency-mt-unsafe)
  *status = capability != kNvlink || has_nvlink[0] == '1' ? 0 : kNotSupported;
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
