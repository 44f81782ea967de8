#pragma once

#include "cuda/runtime/driver.h"
#include "transport/sockets/descriptor.h"

namespace tutti::cuda {

// Device memory that other processes can map. It lives until the last of them lets go, so a rank
// that dies takes nothing from under another's kernel. The device must be current.
class DeviceMemory {
 public:
  // Rounds the size up to whole pages. Throws `invalid_argument` if there is not that much.
  DeviceMemory(int device, size_t bytes);
  // Maps another rank's, of that `size()`, for kernels on `device`.
  DeviceMemory(int device, size_t size, const Descriptor& exported);
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;
  ~DeviceMemory();

  std::byte* data() const { return reinterpret_cast<std::byte*>(address_); }
  size_t size() const { return size_; }
  Descriptor share() const;

 private:
  // The others delegate to it, so that the destructor undoes half a construction.
  explicit DeviceMemory(int device) : device_(device) {}
  void map();

  int device_;
  size_t size_ = 0;
  CUmemGenericAllocationHandle handle_ = 0;
  CUdeviceptr address_ = 0;
  bool mapped_ = false;
};

}  // namespace tutti::cuda
