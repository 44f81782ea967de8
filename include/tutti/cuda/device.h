#pragma once

// Queries about GPUs, and a scope guard for the current device.

#include <cstddef>
#include <optional>
#include <string>

#include <tutti/export.h>

struct CUctx_st;

namespace tutti::cuda {

// A `device` out of range throws `invalid_argument`. Only `memory_info`, `synchronize`,
// `enable_peer_access` and `DeviceScope` create a context.

/// 0 without a driver. Throws `unsupported` if the driver is too old for this build.
TUTTI_API int device_count();
TUTTI_API int current_device();
/// The GPU that owns device or managed memory. Nothing for host memory, pinned or not.
TUTTI_API std::optional<int> device_of(const void* pointer);

/// As in "0000:3b:00.0".
TUTTI_API std::string pci_bus_id(int device);
/// As in nvidia-smi, less the "GPU-". Unlike the index, it is the same in every process.
TUTTI_API std::string uuid(int device);

struct MemoryInfo {
  std::size_t free;
  std::size_t total;
};
TUTTI_API MemoryInfo memory_info(int device);
/// The most shared memory that a block can opt in to.
TUTTI_API std::size_t shared_memory_limit(int device);

TUTTI_API void synchronize(int device);
/// Lets kernels on `device` use memory of `peer`. False if the hardware cannot.
TUTTI_API bool enable_peer_access(int device, int peer);

/// Makes `device` current. At the end of the scope it restores the previous context, or none.
class TUTTI_API DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  CUctx_st* previous_ = nullptr;
  bool switched_ = false;
};

}  // namespace tutti::cuda
