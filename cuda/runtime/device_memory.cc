#include "cuda/runtime/device_memory.h"

#include <fcntl.h>

#include <tutti/cuda/device.h>

#include "core/types.h"

namespace tutti::cuda {

namespace {

CUmemAllocationProp exportable_on(int device) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
  return properties;
}

}  // namespace

DeviceMemory::DeviceMemory(int device, size_t bytes) : DeviceMemory(device) {
  if (bytes > PTRDIFF_MAX) throw_out_of_memory(bytes, device);
  const CUmemAllocationProp properties = exportable_on(device);
  size_t page = 0;
  TUTTI_CHECK(
      driver().cuMemGetAllocationGranularity(&page, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  size_ = round_up(std::max<size_t>(bytes, 1), page);
  map_new();
}

DeviceMemory::DeviceMemory(int device, size_t size, const Descriptor& exported)
    : DeviceMemory(device) {
  size_ = size;
  map_exported(exported);
}

void DeviceMemory::map_new() {
  const CUmemAllocationProp properties = exportable_on(device_);
  const CUresult status = driver().cuMemCreate(&handle_, size_, &properties, 0);
  if (status != CUDA_SUCCESS && size_ > memory_info(device_).free)
    throw_out_of_memory(size_, device_);
  TUTTI_CHECK_WITH(status, fmt::format("allocating {} bytes", size_));
  map();
}

void DeviceMemory::map_exported(const Descriptor& exported) {
  void* number = reinterpret_cast<void*>(static_cast<intptr_t>(exported.get()));
  TUTTI_CHECK(driver().cuMemImportFromShareableHandle(&handle_, number,
                                                      CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
  map();
}

void DeviceMemory::unmap() {
  if (std::exchange(mapped_, false)) driver().cuMemUnmap(address_, size_);
  if (handle_ != 0) driver().cuMemRelease(std::exchange(handle_, 0));
}

void DeviceMemory::map() {
  if (address_ == 0) TUTTI_CHECK(driver().cuMemAddressReserve(&address_, size_, 0, 0, 0));
  TUTTI_CHECK(driver().cuMemMap(address_, size_, 0, handle_, 0));
  mapped_ = true;
  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, device_},
                               CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  TUTTI_CHECK(driver().cuMemSetAccess(address_, size_, &access, 1));
}

DeviceMemory::~DeviceMemory() {
  clean_up_on(
      device_,
      [](void* self) {
        DeviceMemory& memory = *static_cast<DeviceMemory*>(self);
        memory.unmap();
        if (memory.address_ != 0) driver().cuMemAddressFree(memory.address_, memory.size_);
      },
      this);
}

Descriptor DeviceMemory::export_descriptor() const {
  return Descriptor::open([&] {
    int number = -1;
    TUTTI_CHECK(driver().cuMemExportToShareableHandle(&number, handle_,
                                                      CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    fcntl(number, F_SETFD, FD_CLOEXEC);
    return number;
  });
}

}  // namespace tutti::cuda
