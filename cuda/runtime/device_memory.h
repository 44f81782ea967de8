#pragma once

#include "cuda/runtime/driver.h"
#include "transport/sockets/descriptor.h"

namespace tutti::cuda {

// Device memory that other processes can map. It lives until the last process unmaps it, so a
// rank's death cannot free memory that another rank's kernel is using. The device must be current.
class DeviceMemory {
 public:
  // Rounds the size up to whole pages. Throws `invalid_argument` if the GPU is out of memory.
  DeviceMemory(int device, size_t bytes);
  // Maps the memory that another rank exported with `export_descriptor`, for kernels on `device`.
  // `size` is that rank's `size()`.
  DeviceMemory(int device, size_t size, const Descriptor& exported);
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;
  ~DeviceMemory();

  std::byte* data() const { return reinterpret_cast<std::byte*>(address_); }
  size_t size() const { return size_; }
  Descriptor export_descriptor() const;

  // Gives the pages back, and keeps their addresses reserved.
  void unmap();
  // At those addresses: new pages, or those that another rank has exported.
  void map_new();
  void map_exported(const Descriptor& exported);

 private:
  // The public constructors delegate to this one, so that the destructor runs if they throw.
  explicit DeviceMemory(int device) : device_(device) {}
  void map();

  int device_;
  size_t size_ = 0;
  CUmemGenericAllocationHandle handle_ = 0;
  CUdeviceptr address_ = 0;
  bool mapped_ = false;
};

}  // namespace tutti::cuda
