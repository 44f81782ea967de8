#pragma once

// What the layer knows of this process. A `device` is a number as the process sees it, and a `gpu`
// is a place in the machine.

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <array>
#include <atomic>
#include <bitset>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "tests/virtual_gpus/virtual_gpus.h"

// Defines what the linker calls in place of a function of CUDA's runtime. The build looks for lines
// that begin so.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define WRAP(function, ...)                        \
  extern "C" decltype(function) __real_##function; \
  extern "C" cudaError_t __wrap_##function(__VA_ARGS__)
// NOLINTEND(bugprone-macro-parentheses)

// The driver's own function.
#define REAL(function)                                                        \
  [] {                                                                        \
    static void* const real = ::tutti::test::real_driver_function(#function); \
    return reinterpret_cast<decltype(function)*>(real);                       \
  }()

namespace tutti::test {

inline constexpr int kMaxVirtualGpus = 16;

struct VirtualMemory {
  enum class Kind : uint8_t {
    plain,    // cudaDeviceEnablePeerAccess covers it, and any copy works.
    mapped,   // Pools and virtual mappings, which only `mapped_on` reaches.
    managed,  // Every GPU reaches it.
  };
  size_t bytes;
  int gpu;
  Kind kind;
  std::bitset<kMaxVirtualGpus> mapped_on{};  // By device.
};

struct VirtualState {
  VirtualState();

  std::vector<int> gpus;  // By device.
  std::array<std::atomic<bool>, kMaxVirtualGpus> has_context{};
  std::array<std::atomic<bool>, kMaxVirtualGpus> is_used{};

  std::mutex mutex;
  std::map<const void*, int> devices;  // Of streams and events.
  std::set<std::pair<int, int>> peer_access;
  std::map<uintptr_t, VirtualMemory> memory;
  std::map<CUmemGenericAllocationHandle, int> gpus_of_handles;

  bool is_device(int device) const { return device >= 0 && device < std::ssize(gpus); }
  int device_of_gpu(int gpu) const;  // -1 if it is hidden.
  bool can_reach(int device, int gpu) const {
    return gpus[device] == gpu || virtual_machine()->has_peer_access;
  }
};

// Reads CUDA_VISIBLE_DEVICES at the first call.
VirtualState& virtual_state();

// The current device. As in CUDA, a thread that has none gets a context on device 0.
int use_current_device();
std::optional<VirtualMemory> find_virtual_memory(const void* address);
// Whether kernels and copies on `device` can use that address.
bool is_accessible(int device, const void* address);

// Those in the arguments of a launch, which have these sizes.
std::span<const void* const> find_pointers(std::span<const size_t> sizes, void** arguments);

// Fails the test, and returns `status`.
cudaError_t violation(cudaError_t status, const std::string& what);

void* real_driver_function(const char* name);

// What the library gets in place of the driver's functions, while there is a virtual machine.
std::map<std::string, void*>& driver_wrappers();
// NOLINTBEGIN(bugprone-macro-parentheses)
#define WRAP_DRIVER(function, ...)                                                    \
  static decltype(function) wrapped_##function;                                       \
  static const auto registered_##function = ::tutti::test::driver_wrappers().emplace( \
      #function, reinterpret_cast<void*>(wrapped_##function));                        \
  static CUresult wrapped_##function(__VA_ARGS__)
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace tutti::test
