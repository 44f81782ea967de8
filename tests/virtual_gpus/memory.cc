// Device memory lies on one GPU, and others reach it only if they have asked and are able.

#include <fcntl.h>
#include <sys/mman.h>

#include <csignal>

#include <fmt/format.h>

#include "tests/virtual_gpus/state.h"

namespace tutti::test {
namespace {

using MemoryKind = VirtualMemory::Kind;

// The GPU behind each IPC handle, by the handle's hash. All processes of a test share the table.
constexpr size_t kIpcEntries = size_t{1} << 20;
auto* const gpus_of_ipc_handles = static_cast<uint8_t*>(
    mmap(nullptr, kIpcEntries, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));

uint8_t& gpu_of(const cudaIpcMemHandle_t& handle) {
  return gpus_of_ipc_handles[std::hash<std::string_view>()({handle.reserved, sizeof handle}) %
                             kIpcEntries];
}

void remember(const void* data, const VirtualMemory& memory) {
  const std::lock_guard lock(virtual_state().mutex);
  virtual_state().memory[reinterpret_cast<uintptr_t>(data)] = memory;
}

void forget(const void* data) {
  if (virtual_machine() == nullptr) return;
  const std::lock_guard lock(virtual_state().mutex);
  virtual_state().memory.erase(reinterpret_cast<uintptr_t>(data));
}

cudaError_t note_allocation(cudaError_t status, void** data, size_t bytes, MemoryKind kind,
                            cudaStream_t stream = nullptr) {
  if (virtual_machine() == nullptr || status != cudaSuccess) return status;
  const int device = device_of_virtual_stream(stream);
  virtual_state().is_used[device] = true;
  remember(*data, {bytes, virtual_state().gpus[device], kind, 1U << device});
  return status;
}

int gpu_of_handle(CUmemGenericAllocationHandle handle) {
  const std::lock_guard lock(virtual_state().mutex);
  return virtual_state().gpus_of_handles.at(handle);
}

void note_handle(CUmemGenericAllocationHandle handle, int gpu) {
  const std::lock_guard lock(virtual_state().mutex);
  virtual_state().gpus_of_handles[handle] = gpu;
}

const void* as_pointer(CUdeviceptr address) { return reinterpret_cast<const void*>(address); }

// The driver finds a way for any copy of plain memory. With a pool or a virtual mapping at either
// end, the stream's device must reach both ends.
cudaError_t check_copy(const void* to, const void* from, cudaStream_t stream) {
  const int device = device_of_virtual_stream(stream);
  const auto is_mapped = [](const void* address) {
    const auto memory = find_virtual_memory(address);
    return memory && memory->kind == MemoryKind::mapped;
  };
  if ((!is_mapped(to) && !is_mapped(from)) ||
      (is_accessible(device, to) && is_accessible(device, from)))
    return cudaSuccess;
  return violation(cudaErrorInvalidValue,
                   fmt::format("a copy of mapped memory from device {} to {} on a stream of {}",
                               owner_of_virtual_memory(from), owner_of_virtual_memory(to), device));
}

}  // namespace

std::optional<VirtualMemory> find_virtual_memory(const void* address) {
  const auto number = reinterpret_cast<uintptr_t>(address);
  const std::lock_guard lock(virtual_state().mutex);
  auto next = virtual_state().memory.upper_bound(number);
  if (next == virtual_state().memory.begin()) return std::nullopt;
  const auto& [start, memory] = *--next;
  return number - start < memory.bytes ? std::optional(memory) : std::nullopt;
}

int owner_of_virtual_memory(const void* address) {
  const auto memory = find_virtual_memory(address);
  return memory ? virtual_state().device_of_gpu(memory->gpu) : -1;
}

bool is_accessible(int device, const void* address) {
  const auto memory = find_virtual_memory(address);
  if (!memory || memory->kind == MemoryKind::managed || memory->mapped_on[device]) return true;
  const std::lock_guard lock(virtual_state().mutex);
  return memory->kind == MemoryKind::plain &&
         virtual_state().peer_access.contains({device, virtual_state().device_of_gpu(memory->gpu)});
}

WRAP(cudaMalloc, void** data, size_t bytes) {
  return note_allocation(__real_cudaMalloc(data, bytes), data, bytes, MemoryKind::plain);
}

WRAP(cudaMallocManaged, void** data, size_t bytes, unsigned flags) {
  return note_allocation(__real_cudaMallocManaged(data, bytes, flags), data, bytes,
                         MemoryKind::managed);
}

WRAP(cudaMallocAsync, void** data, size_t bytes, cudaStream_t stream) {
  return note_allocation(__real_cudaMallocAsync(data, bytes, stream), data, bytes,
                         MemoryKind::mapped, stream);
}

WRAP(cudaFree, void* data) {
  if (virtual_machine() != nullptr) use_current_device();
  forget(data);
  return __real_cudaFree(data);
}

WRAP(cudaFreeAsync, void* data, cudaStream_t stream) {
  forget(data);
  return __real_cudaFreeAsync(data, stream);
}

// CUDA says which device's context has pinned the memory.
WRAP(cudaHostAlloc, void** data, size_t bytes, unsigned flags) {
  const cudaError_t status = __real_cudaHostAlloc(data, bytes, flags);
  if (virtual_machine() == nullptr || status != cudaSuccess) return status;
  const int device = use_current_device();
  const std::lock_guard lock(virtual_state().mutex);
  virtual_state().devices[*data] = device;
  return status;
}

WRAP(cudaHostRegister, void* data, size_t bytes, unsigned flags) {
  if (virtual_machine() != nullptr) use_current_device();
  return __real_cudaHostRegister(data, bytes, flags);
}

WRAP(cudaHostUnregister, void* data) {
  if (virtual_machine() != nullptr) use_current_device();
  return __real_cudaHostUnregister(data);
}

WRAP(cudaIpcGetMemHandle, cudaIpcMemHandle_t* handle, void* data) {
  const cudaError_t status = __real_cudaIpcGetMemHandle(handle, data);
  if (virtual_machine() != nullptr && status == cudaSuccess)
    gpu_of(*handle) = find_virtual_memory(data).value().gpu;
  return status;
}

WRAP(cudaIpcOpenMemHandle, void** data, cudaIpcMemHandle_t handle, unsigned flags) {
  if (virtual_machine() == nullptr) return __real_cudaIpcOpenMemHandle(data, handle, flags);
  const int device = use_current_device();
  if (!virtual_state().can_reach(device, gpu_of(handle))) return cudaErrorPeerAccessUnsupported;
  if (const cudaError_t status = __real_cudaIpcOpenMemHandle(data, handle, flags)) return status;
  CUdeviceptr base = 0;
  size_t bytes = 0;
  REAL(cuMemGetAddressRange_v2)(&base, &bytes, reinterpret_cast<CUdeviceptr>(*data));
  remember(*data, {bytes, gpu_of(handle), MemoryKind::mapped, 1U << device});
  return cudaSuccess;
}

WRAP(cudaIpcCloseMemHandle, void* data) {
  forget(data);
  return __real_cudaIpcCloseMemHandle(data);
}

WRAP(cudaPointerGetAttributes, cudaPointerAttributes* attributes, const void* data) {
  const cudaError_t status = __real_cudaPointerGetAttributes(attributes, data);
  if (virtual_machine() == nullptr || !find_virtual_memory(data)) return status;
  attributes->device = owner_of_virtual_memory(data);
  if (!is_accessible(use_current_device(), data)) attributes->devicePointer = nullptr;
  return status;
}

WRAP(cudaMemcpyAsync, void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
     cudaStream_t stream) {
  if (virtual_machine() != nullptr) {
    if (const cudaError_t status = check_copy(to, from, stream)) return status;
  }
  return __real_cudaMemcpyAsync(to, from, bytes, kind, stream);
}

WRAP(cudaMemsetAsync, void* data, int value, size_t bytes, cudaStream_t stream) {
  if (virtual_machine() != nullptr && !is_accessible(device_of_virtual_stream(stream), data)) {
    return violation(cudaErrorInvalidValue,
                     fmt::format("a stream of device {} to fill memory of device {}",
                                 device_of_virtual_stream(stream), owner_of_virtual_memory(data)));
  }
  return __real_cudaMemsetAsync(data, value, bytes, stream);
}

WRAP_DRIVER(cuPointerGetAttributes, unsigned count, CUpointer_attribute* attributes, void** values,
            CUdeviceptr address) {
  const CUresult status = REAL(cuPointerGetAttributes)(count, attributes, values, address);
  for (unsigned i = 0; i < count && status == CUDA_SUCCESS; ++i) {
    if (attributes[i] != CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) continue;
    int& device = *static_cast<int*>(values[i]);
    device = owner_of_virtual_memory(as_pointer(address));
    if (device >= 0) continue;
    const std::lock_guard lock(virtual_state().mutex);
    const auto pinned = virtual_state().devices.find(as_pointer(address));
    device = pinned != virtual_state().devices.end() ? pinned->second : 0;
  }
  return status;
}

WRAP_DRIVER(cuMemGetAllocationGranularity, size_t* bytes, const CUmemAllocationProp* properties,
            CUmemAllocationGranularity_flags option) {
  CUmemAllocationProp real = *properties;
  real.location.id = 0;
  return REAL(cuMemGetAllocationGranularity)(bytes, &real, option);
}

WRAP_DRIVER(cuMemCreate, CUmemGenericAllocationHandle* handle, size_t bytes,
            const CUmemAllocationProp* properties, unsigned long long flags) {
  CUmemAllocationProp real = *properties;
  real.location.id = 0;
  const CUresult status = REAL(cuMemCreate)(handle, bytes, &real, flags);
  virtual_state().is_used[properties->location.id] = true;
  if (status == CUDA_SUCCESS)
    note_handle(*handle, virtual_state().gpus.at(properties->location.id));
  return status;
}

// The GPU travels with the descriptor, as the signal of its open file, which nothing else uses.
WRAP_DRIVER(cuMemExportToShareableHandle, void* file, CUmemGenericAllocationHandle handle,
            CUmemAllocationHandleType type, unsigned long long flags) {
  const CUresult status = REAL(cuMemExportToShareableHandle)(file, handle, type, flags);
  if (status == CUDA_SUCCESS)
    fcntl(*static_cast<int*>(file), F_SETSIG, SIGRTMIN + gpu_of_handle(handle));
  return status;
}

WRAP_DRIVER(cuMemImportFromShareableHandle, CUmemGenericAllocationHandle* handle, void* file,
            CUmemAllocationHandleType type) {
  const int gpu = fcntl(static_cast<int>(reinterpret_cast<intptr_t>(file)), F_GETSIG) - SIGRTMIN;
  const CUresult status = REAL(cuMemImportFromShareableHandle)(handle, file, type);
  if (status == CUDA_SUCCESS) note_handle(*handle, gpu);
  return status;
}

WRAP_DRIVER(cuMemMap, CUdeviceptr address, size_t bytes, size_t offset,
            CUmemGenericAllocationHandle handle, unsigned long long flags) {
  const CUresult status = REAL(cuMemMap)(address, bytes, offset, handle, flags);
  if (status == CUDA_SUCCESS)
    remember(as_pointer(address), {bytes, gpu_of_handle(handle), MemoryKind::mapped});
  return status;
}

WRAP_DRIVER(cuMemSetAccess, CUdeviceptr address, size_t bytes, const CUmemAccessDesc* access,
            size_t count) {
  VirtualMemory memory = find_virtual_memory(as_pointer(address)).value();
  for (size_t i = 0; i < count; ++i) {
    if (!virtual_state().can_reach(access[i].location.id, memory.gpu))
      return CUDA_ERROR_INVALID_DEVICE;
    memory.mapped_on.set(access[i].location.id);
  }
  remember(as_pointer(address), memory);
  CUmemAccessDesc real = access[0];
  real.location.id = 0;
  return REAL(cuMemSetAccess)(address, bytes, &real, 1);
}

WRAP_DRIVER(cuMemUnmap, CUdeviceptr address, size_t bytes) {
  forget(as_pointer(address));
  return REAL(cuMemUnmap)(address, bytes);
}

}  // namespace tutti::test
