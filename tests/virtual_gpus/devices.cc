// The machine, its devices, and their contexts.

#include <dlfcn.h>
#include <sys/mman.h>

#include <fstream>
#include <numeric>
#include <sstream>

#include "core/error.h"
#include "core/settings.h"
#include "core/test_hooks.h"
#include "tests/support/ranks.h"
#include "tests/support/server.h"
#include "tests/virtual_gpus/state.h"

namespace tutti::test {
namespace {

thread_local int current_virtual_device = -1;

int max_virtual_peers = kMaxVirtualGpus;

std::optional<VirtualMachine>& chosen_machine() {
  static std::optional<VirtualMachine> machine;
  return machine;
}

void* interpose(const char* name, void* real) {
  Dl_info library{};
  if (std::string_view(name).starts_with("nccl") && dladdr(real, &library) != 0 &&
      std::string_view(library.dli_fname).find("/stand-ins/") == std::string_view::npos)
    fail(ErrorCode::unsupported, "NCCL would not see the virtual GPUs");
  const auto found = driver_wrappers().find(name);
  return found != driver_wrappers().end() ? found->second : real;
}

// What the user gave the test program, which picks the real GPU.
const std::optional<std::string> kRealVisibleGpus = variable("CUDA_VISIBLE_DEVICES");

// A test hides virtual GPUs by giving the variable another value. A list ends at its first invalid
// entry.
std::vector<int> read_visible_gpus() {
  std::vector<int> gpus(virtual_machine()->gpus);
  std::iota(gpus.begin(), gpus.end(), 0);
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");  // NOLINT(concurrency-mt-unsafe)
  if (visible == nullptr || visible == kRealVisibleGpus) return gpus;
  gpus.clear();
  std::istringstream list(visible);
  for (int gpu = 0; list >> gpu && gpu >= 0 && gpu < virtual_machine()->gpus; list.ignore())
    gpus.push_back(gpu);
  if (!gpus.empty()) set_variable("CUDA_VISIBLE_DEVICES", kRealVisibleGpus.value_or("0"));
  return gpus;
}

// A context's handle is the address of its flag.
CUcontext context_of(int device) {
  return device < 0 ? nullptr : reinterpret_cast<CUcontext>(&virtual_state().has_context[device]);
}

// The one real device, for any virtual one.
int real_device(int device) {
  if (virtual_machine() == nullptr) return device;
  return virtual_state().is_device(device) ? 0 : -1;
}

}  // namespace

void use_virtual_machine(const std::string& name) {
  for (const VirtualMachine& machine : {VirtualMachine{"nvlink", 16, true, true},
                                        {"pcie", 8, false, true},
                                        {"workstation", 8, false, false}}) {
    if (machine.name == name) chosen_machine() = machine;
  }
  if (!chosen_machine() || chosen_machine()->name != name)
    throw_invalid("there is no machine {}: give nvlink, pcie or workstation", in_quotes(name));
  test_hooks.interpose = interpose;
  test_hooks.gpus_share_queues = !is_emulated();

  const std::string path = fmt::format("/proc/self/fd/{}", memfd_create("topology", 0));
  std::ofstream(path) << describe_server(chosen_machine()->gpus);
  set_variable("HWLOC_XMLFILE", path);
  set_variable("VIRTUAL_NVLINK", chosen_machine()->has_nvlink ? "1" : "0");
  load_stand_in("nvml/libnvidia-ml.so.1");
}

const VirtualMachine* virtual_machine() {
  static const bool has_read_variable = [] {
    if (const auto name = variable("VIRTUAL_GPUS"); name && !chosen_machine())
      use_virtual_machine(*name);
    return true;
  }();
  return has_read_variable && chosen_machine() ? &*chosen_machine() : nullptr;
}

VirtualState::VirtualState() : gpus(read_visible_gpus()) {}

VirtualState& virtual_state() {
  static auto* state = new VirtualState;
  return *state;
}

int VirtualState::device_of_gpu(int gpu) const {
  const auto found = std::find(gpus.begin(), gpus.end(), gpu);
  return found == gpus.end() ? -1 : static_cast<int>(found - gpus.begin());
}

int use_current_device() {
  current_virtual_device = std::max(current_virtual_device, 0);
  virtual_state().has_context[current_virtual_device] = true;
  return current_virtual_device;
}

void limit_virtual_peers(int most) { max_virtual_peers = most; }

std::set<int> devices_with_context() {
  std::set<int> devices;
  for (int device = 0; device < kMaxVirtualGpus; ++device) {
    if (virtual_state().has_context[device]) devices.insert(device);
  }
  return devices;
}

void expect_no_stray_context() {
  if (virtual_machine() == nullptr) return;
  for (const int device : devices_with_context())
    EXPECT_TRUE(virtual_state().is_used[device]) << "a stray context on device " << device;
}

cudaError_t violation(cudaError_t status, const std::string& what) {
  ADD_FAILURE() << "separate GPUs would not allow " << what;
  return status;
}

void* real_driver_function(const char* name) {
  return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
}

std::map<std::string, void*>& driver_wrappers() {
  static auto* wrappers = new std::map<std::string, void*>;
  return *wrappers;
}

WRAP(cudaGetDeviceCount, int* count) {
  if (virtual_machine() == nullptr) return __real_cudaGetDeviceCount(count);
  const size_t visible = virtual_state().gpus.size();  // First, since it changes the variable.
  const cudaError_t status = __real_cudaGetDeviceCount(count);
  if (status == cudaSuccess) *count = static_cast<int>(visible);
  return status;
}

WRAP(cudaGetDevice, int* device) {
  if (virtual_machine() == nullptr) return __real_cudaGetDevice(device);
  *device = std::max(current_virtual_device, 0);
  return cudaSuccess;
}

WRAP(cudaSetDevice, int device) {
  const cudaError_t status = __real_cudaSetDevice(real_device(device));
  if (virtual_machine() == nullptr || status != cudaSuccess) return status;
  current_virtual_device = device;
  use_current_device();
  return cudaSuccess;
}

WRAP(cudaDeviceGetAttribute, int* value, cudaDeviceAttr attribute, int device) {
  return __real_cudaDeviceGetAttribute(value, attribute, real_device(device));
}

WRAP(cudaDeviceGetPCIBusId, char* text, int length, int device) {
  if (virtual_machine() == nullptr) return __real_cudaDeviceGetPCIBusId(text, length, device);
  const std::string id =
      server_gpu_bus_id(virtual_state().gpus.at(device), virtual_machine()->gpus);
  (void)std::snprintf(text, length, "%s", id.c_str());
  return cudaSuccess;
}

WRAP(cudaDeviceCanAccessPeer, int* possible, int device, int peer) {
  if (virtual_machine() == nullptr) return __real_cudaDeviceCanAccessPeer(possible, device, peer);
  *possible = device != peer && virtual_machine()->has_peer_access ? 1 : 0;
  return cudaSuccess;
}

WRAP(cudaDeviceEnablePeerAccess, int peer, unsigned flags) {
  if (virtual_machine() == nullptr) return __real_cudaDeviceEnablePeerAccess(peer, flags);
  const int device = use_current_device();
  if (!virtual_machine()->has_peer_access || peer == device)
    return violation(cudaErrorInvalidDevice, fmt::format("peer access to device {}", peer));
  virtual_state().has_context[peer] = true;
  const std::lock_guard lock(virtual_state().mutex);
  auto& enabled = virtual_state().peer_access;
  if (enabled.contains({device, peer})) return cudaErrorPeerAccessAlreadyEnabled;
  if (std::distance(enabled.lower_bound({device, 0}), enabled.lower_bound({device + 1, 0})) >=
      max_virtual_peers)
    return cudaErrorTooManyPeers;
  enabled.emplace(device, peer);
  return cudaSuccess;
}

WRAP_DRIVER(cuDeviceGetUuid_v2, CUuuid* uuid, CUdevice device) {
  const CUresult status = REAL(cuDeviceGetUuid_v2)(uuid, real_device(device));
  if (status == CUDA_SUCCESS) uuid->bytes[15] = static_cast<char>(virtual_state().gpus[device]);
  return status;
}

WRAP_DRIVER(cuDevicePrimaryCtxGetState, CUdevice device, unsigned* /*flags*/, int* active) {
  *active = virtual_state().has_context.at(device) ? 1 : 0;
  return CUDA_SUCCESS;
}

WRAP_DRIVER(cuCtxGetCurrent, CUcontext* context) {
  if (context == nullptr) return CUDA_ERROR_INVALID_VALUE;
  *context = context_of(current_virtual_device);
  return CUDA_SUCCESS;
}

WRAP_DRIVER(cuCtxSetCurrent, CUcontext context) {
  if (context == nullptr) {
    current_virtual_device = -1;
    return REAL(cuCtxSetCurrent)(nullptr);
  }
  current_virtual_device = static_cast<int>(reinterpret_cast<std::atomic<bool>*>(context) -
                                            virtual_state().has_context.data());
  return __real_cudaSetDevice(0) == cudaSuccess ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

WRAP_DRIVER(cuCtxGetDevice, CUdevice* device) {
  *device = current_virtual_device;
  return *device >= 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

WRAP_DRIVER(cuStreamGetCtx, CUstream stream, CUcontext* context) {
  *context = context_of(device_of_virtual_stream(stream));
  return CUDA_SUCCESS;
}

}  // namespace tutti::test
