#include "cuda/runtime/device_memory.h"

#include <fcntl.h>

#include <tutti/cuda/device.h>

#include "core/types.h"

namespace tutti::cuda {

DeviceMemory::DeviceMemory(int device, size_t bytes) : DeviceMemory(device) {
  if (bytes > PTRDIFF_MAX) throw_out_of_memory(bytes, device);
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
  size_t page = 0;
  TUTTI_CHECK(
      driver().cuMemGetAllocationGranularity(&page, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  size_ = round_up(std::max<size_t>(bytes, 1), page);
  const CUresult status = driver().cuMemCreate(&handle_, size_, &properties, 0);
  if (status != CUDA_SUCCESS && size_ > memory_info(device).free)
    throw_out_of_memory(bytes, device);
  TUTTI_CHECK_WITH(status, fmt::format("allocating {} bytes", bytes));
  map();
}

DeviceMemory::DeviceMemory(int device, size_t size, const Descriptor& exported)
    : DeviceMemory(device) {
  size_ = size;
  void* number = reinterpret_cast<void*>(static_cast<intptr_t>(exported.get()));
  TUTTI_CHECK(driver().cuMemImportFromShareableHandle(&handle_, number,
                                                      CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
  map();
}

void DeviceMemory::map() {
  TUTTI_CHECK(driver().cuMemAddressReserve(&address_, size_, 0, 0, 0));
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
        const DeviceMemory& memory = *static_cast<DeviceMemory*>(self);
        if (memory.mapped_) driver().cuMemUnmap(memory.address_, memory.size_);
        if (memory.address_ != 0) driver().cuMemAddressFree(memory.address_, memory.size_);
        if (memory.handle_ != 0) driver().cuMemRelease(memory.handle_);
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
