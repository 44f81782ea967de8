#include <tutti/cuda/device.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>

#include <fmt/format.h>

#include "cuda/runtime/driver.h"
#include "cuda/runtime/locate.h"

namespace tutti::cuda {

std::optional<int> device_of(const void* pointer) {
  const Location location = locate(pointer);
  return location.is_device() ? std::optional(location.index()) : std::nullopt;
}

// A runtime works with any driver of its own major version or a later one.
void refuse_old_driver() {
  int version = 0;  // Stays so without a driver.
  cudaDriverGetVersion(&version);
  constexpr int kMajor = CUDART_VERSION / 1000;
  if (version == 0 || version / 1000 >= kMajor) return;
  fail(ErrorCode::unsupported,
       "the NVIDIA driver is for CUDA {}.{}, but tutti was built with CUDA {}.{}: install a driver "
       "for CUDA {}{}",
       version / 1000, version % 1000 / 10, kMajor, CUDART_VERSION % 1000 / 10, kMajor,
       version / 1000 >= 12 ? fmt::format(", or build tutti with CUDA {}", version / 1000) : "");
}

int device_count() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) refuse_old_driver();
  if (status == cudaErrorNoDevice || status == cudaErrorInsufficientDriver ||
      status == cudaErrorStubLibrary)
    return 0;
  TUTTI_CHECK_WITH(status, "counting GPUs");
  return count;
}

void require_device(int device) {
  const int count = device_count();
  if (device < 0 || device >= count)
    throw_invalid("there is no device {}: this process sees {} GPU{}", device, count,
                  count == 1 ? "" : "s");
}

int current_device() {
  require_device(0);
  int device = 0;
  TUTTI_CHECK(cudaGetDevice(&device));
  return device;
}

std::string pci_bus_id(int device) {
  require_device(device);
  std::array<char, 32> text{};
  TUTTI_CHECK(cudaDeviceGetPCIBusId(text.data(), text.size(), device));
  std::transform(text.begin(), text.end(), text.begin(),
                 [](unsigned char c) { return std::tolower(c); });
  return text.data();
}

CUuuid uuid_bytes(int device) {
  require_device(device);
  CUuuid id{};
  TUTTI_CHECK(driver().cuDeviceGetUuid_v2(&id, device));  // This version tells MIG instances apart.
  return id;
}

std::string uuid(int device) {
  std::string text = fmt::format(
      "{:02x}", fmt::join(std::bit_cast<std::array<uint8_t, 16>>(uuid_bytes(device)), ""));
  for (const size_t at : {20, 16, 12, 8}) text.insert(at, "-");
  return text;
}

// cudaStreamGetDevice would need the driver R570.
int device_of_stream(cudaStream_t stream) {
  if (stream == nullptr || stream == cudaStreamLegacy || stream == cudaStreamPerThread)
    return current_device();
  CUcontext previous = nullptr;
  CUcontext owner = nullptr;
  TUTTI_CHECK(driver().cuCtxGetCurrent(&previous));
  TUTTI_CHECK(driver().cuStreamGetCtx(stream, &owner));
  if (owner != previous) TUTTI_CHECK(driver().cuCtxSetCurrent(owner));
  CUdevice device = 0;
  const CUresult status = driver().cuCtxGetDevice(&device);
  if (owner != previous) TUTTI_CHECK(driver().cuCtxSetCurrent(previous));
  TUTTI_CHECK_WITH(status, "asking for a stream's GPU");
  return device;
}

MemoryInfo memory_info(int device) {
  const DeviceScope scope(device);
  MemoryInfo info{};
  TUTTI_CHECK(cudaMemGetInfo(&info.free, &info.total));
  return info;
}

void throw_out_of_memory(size_t bytes, int device) {
  const MemoryInfo info = memory_info(device);
  throw_invalid("cannot allocate {} bytes on GPU {}: {} of its {} are free", bytes, device,
                info.free, info.total);
}

size_t shared_memory_limit(int device) {
  require_device(device);
  int bytes = 0;
  TUTTI_CHECK(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  return static_cast<size_t>(bytes);
}

void synchronize(int device) {
  const DeviceScope scope(device);
  TUTTI_CHECK(cudaDeviceSynchronize());
}

bool enable_peer_access(int device, int peer) {
  require_device(device);
  require_device(peer);
  if (device == peer) return true;
  int possible = 0;
  TUTTI_CHECK(cudaDeviceCanAccessPeer(&possible, device, peer));
  if (possible == 0) return false;
  const DeviceScope scope(device);
  const cudaError_t status = cudaDeviceEnablePeerAccess(peer, 0);
  // Without NVSwitch, a GPU can have only eight peers.
  if (!StatusTraits<cudaError_t>::ok(status) && status == cudaErrorTooManyPeers) return false;
  TUTTI_CHECK_WITH(status, fmt::format("enabling access to GPU {}", peer));
  return true;
}

// Saves and restores the context, not the device index. Otherwise a thread that had no context
// would get one on device 0.
DeviceScope::DeviceScope(int device) {
  CUdevice current = -1;
  if (driver_is_loaded() && driver().cuCtxGetDevice(&current) == CUDA_SUCCESS && current == device)
    return;
  require_device(device);
  TUTTI_CHECK(driver().cuCtxGetCurrent(&previous_));
  TUTTI_CHECK_WITH(cudaSetDevice(device), fmt::format("GPU {}", device));
  switched_ = true;
}

DeviceScope::~DeviceScope() {
  if (switched_) driver().cuCtxSetCurrent(previous_);
}

void clean_up_on(int device, void (*undo)(void*), void* handle) noexcept {
  try {
    const DeviceScope scope(device);
    const RelaxedCapture relaxed;
    undo(handle);
    cudaGetLastError();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the runtime is shutting down, and frees it all.
  }
}

}  // namespace tutti::cuda
