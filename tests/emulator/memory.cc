// Device memory is host memory that is listed as such. What processes can share is a memory file.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "tests/emulator/streams.h"

namespace tutti::emulator {
namespace {

constexpr size_t kTotalBytes = size_t{16} << 30;
constexpr size_t kPageBytes = size_t{2} << 20;

enum class Kind : uint8_t { plain, pool, mapped, imported, managed, pinned };

struct Allocation {
  char* data;
  size_t bytes;
  Kind kind;
  int file = -1;
};

// What cuMemCreate makes.
struct PhysicalMemory {
  int file;
  size_t own_bytes;  // 0 if imported.
};

struct IpcHandle {
  pid_t process;
  int file;
  size_t bytes;
};

class Allocations {
 public:
  void add(const Allocation& allocation) {
    const std::lock_guard lock(mutex_);
    by_start_[allocation.data] = allocation;
  }
  std::optional<Allocation> remove(const void* data) {
    const std::lock_guard lock(mutex_);
    const auto node = by_start_.extract(static_cast<const char*>(data));
    return node ? std::optional(node.mapped()) : std::nullopt;
  }
  // The last allocation that overlaps the range.
  std::optional<Allocation> find(const void* data, size_t bytes = 1) {
    const std::lock_guard lock(mutex_);
    auto next = by_start_.lower_bound(static_cast<const char*>(data) + bytes);
    if (next == by_start_.begin()) return std::nullopt;
    const Allocation& found = (--next)->second;
    return found.data + found.bytes > data ? std::optional(found) : std::nullopt;
  }

  // Adds to the bytes in use, unless they would not fit.
  bool take(size_t bytes) {
    const std::lock_guard lock(mutex_);
    if (bytes > kTotalBytes - used_) return false;
    used_ += bytes;
    return true;
  }
  size_t give_back(size_t bytes) {
    const std::lock_guard lock(mutex_);
    return used_ -= bytes;
  }

 private:
  std::mutex mutex_;
  std::map<const char*, Allocation> by_start_;
  size_t used_ = 0;
};

Allocations& allocations() {
  static auto* allocations = new Allocations;
  return *allocations;
}

// NOLINTNEXTLINE(performance-no-int-to-ptr)
char* pointer_to(CUdeviceptr address) { return reinterpret_cast<char*>(address); }
PhysicalMemory* physical(CUmemGenericAllocationHandle handle) {
  return reinterpret_cast<PhysicalMemory*>(pointer_to(handle));
}
CUmemGenericAllocationHandle new_handle(int file, size_t own_bytes) {
  return reinterpret_cast<CUmemGenericAllocationHandle>(new PhysicalMemory{file, own_bytes});
}

int new_file(size_t bytes) {
  const int file = memfd_create("emulated-gpu", MFD_CLOEXEC);
  if (file < 0 || ftruncate(file, static_cast<off_t>(bytes)) != 0) std::abort();
  return file;
}

bool takes_device_memory(Kind kind) { return kind == Kind::plain || kind == Kind::pool; }

cudaError_t map_new(void** data, size_t bytes, Kind kind, int file = -1) {
  use_context();
  if (takes_device_memory(kind) && !allocations().take(bytes))
    return refuse(cudaErrorMemoryAllocation);
  if (kind == Kind::plain) file = new_file(bytes);
  *data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
               file >= 0 ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS, file, 0);
  if (*data == MAP_FAILED) return refuse(cudaErrorMemoryAllocation);
  allocations().add({static_cast<char*>(*data), bytes, kind, file});
  return cudaSuccess;
}

cudaError_t unmap(void* data) {
  const auto allocation = allocations().remove(data);
  if (!allocation) return data == nullptr ? cudaSuccess : refuse(cudaErrorInvalidValue);
  if (takes_device_memory(allocation->kind)) allocations().give_back(allocation->bytes);
  munmap(data, allocation->bytes);
  if (allocation->file >= 0) close(allocation->file);
  return cudaSuccess;
}

unsigned type_of(const std::optional<Allocation>& allocation) {
  if (!allocation) return 0;
  return allocation->kind == Kind::pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
}

}  // namespace
}  // namespace tutti::emulator

using namespace tutti::emulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaMalloc(void** data, size_t bytes) { return map_new(data, bytes, Kind::plain); }
cudaError_t cudaMallocManaged(void** data, size_t bytes, unsigned /*flags*/) {
  return map_new(data, bytes, Kind::managed);
}
cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned /*flags*/) {
  return map_new(data, bytes, Kind::pinned);
}
cudaError_t cudaMallocAsync(void** data, size_t bytes, cudaStream_t /*stream*/) {
  return map_new(data, bytes, Kind::pool);
}

// As on a GPU, freeing waits for all work of the process.
cudaError_t cudaFree(void* data) {
  cudaDeviceSynchronize();
  return unmap(data);
}
cudaError_t cudaFreeHost(void* data) { return cudaFree(data); }
cudaError_t cudaIpcCloseMemHandle(void* data) { return cudaFree(data); }

// A graph's memory stays.
cudaError_t cudaFreeAsync(void* data, cudaStream_t stream) {
  if (!is_capturing(stream)) enqueue(stream, [=] { unmap(data); });
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  use_context();
  *total = kTotalBytes;
  *free = kTotalBytes - allocations().give_back(0);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* data, size_t bytes, unsigned /*flags*/) {
  use_context();
  if (allocations().find(data, bytes)) return refuse(cudaErrorHostMemoryAlreadyRegistered);
  allocations().add({static_cast<char*>(data), bytes, Kind::pinned});
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* data) {
  cudaDeviceSynchronize();
  return allocations().remove(data) ? cudaSuccess : refuse(cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaHostGetDevicePointer(void** seen, void* data, unsigned /*flags*/) {
  *seen = data;
  return cudaSuccess;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* data) {
  const auto allocation = allocations().find(data);
  if (!allocation || allocation->kind != Kind::plain) return refuse(cudaErrorInvalidValue);
  const IpcHandle own{getpid(), allocation->file, allocation->bytes};
  *handle = {};
  std::memcpy(handle, &own, sizeof own);
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void** data, cudaIpcMemHandle_t handle, unsigned /*flags*/) {
  IpcHandle theirs{};
  std::memcpy(&theirs, &handle, sizeof theirs);
  const std::string path =
      "/proc/" + std::to_string(theirs.process) + "/fd/" + std::to_string(theirs.file);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  return file < 0 ? refuse(cudaErrorInvalidValue)
                  : map_new(data, theirs.bytes, Kind::imported, file);
}

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp* /*properties*/,
                                       CUmemAllocationGranularity_flags /*option*/) {
  *bytes = kPageBytes;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* /*properties*/, unsigned long long /*flags*/) {
  if (!allocations().take(bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = new_handle(new_file(bytes), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  const std::unique_ptr<PhysicalMemory> memory(physical(handle));
  allocations().give_back(memory->own_bytes);
  close(memory->file);
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* file, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType /*type*/,
                                      unsigned long long /*flags*/) {
  *static_cast<int*>(file) = fcntl(physical(handle)->file, F_DUPFD_CLOEXEC, 0);
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* file,
                                        CUmemAllocationHandleType /*type*/) {
  const auto number = static_cast<int>(reinterpret_cast<intptr_t>(file));
  *handle = new_handle(fcntl(number, F_DUPFD_CLOEXEC, 0), 0);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t /*alignment*/,
                             CUdeviceptr /*hint*/, unsigned long long /*flags*/) {
  *address = reinterpret_cast<CUdeviceptr>(
      mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  munmap(pointer_to(address), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t /*offset*/,
                  CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  if (mmap(pointer_to(address), bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, physical(handle)->file,
           0) == MAP_FAILED)
    return CUDA_ERROR_INVALID_VALUE;
  allocations().add({pointer_to(address), bytes, Kind::mapped});
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc* /*access*/,
                        size_t /*count*/) {
  mprotect(pointer_to(address), bytes, PROT_READ | PROT_WRITE);
  return CUDA_SUCCESS;
}

// It does not wait for the GPU: a kernel that still uses the memory faults.
CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  allocations().remove(pointer_to(address));
  mprotect(pointer_to(address), bytes, PROT_NONE);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* bytes, CUdeviceptr address) {
  const auto allocation = allocations().find(pointer_to(address));
  if (!allocation) return CUDA_ERROR_NOT_FOUND;
  *base = reinterpret_cast<CUdeviceptr>(allocation->data);
  if (bytes != nullptr) *bytes = allocation->bytes;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  const auto allocation = allocations().find(pointer_to(address));
  for (unsigned i = 0; i < count; ++i) {
    const auto set = [&](auto value) { std::memcpy(values[i], &value, sizeof value); };
    switch (attributes[i]) {
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        set(type_of(allocation));
        break;
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        set(0);
        break;
      case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        set(allocation && allocation->kind == Kind::managed);
        break;
      case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        set(allocation ? allocation->data : nullptr);
        break;
      case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        set(allocation ? allocation->bytes : 0);
        break;
      default:
        return CUDA_ERROR_INVALID_VALUE;
    }
  }
  return CUDA_SUCCESS;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* data) {
  *attributes = {};
  attributes->type = static_cast<cudaMemoryType>(type_of(allocations().find(data)));
  if (attributes->type != cudaMemoryTypeUnregistered)
    attributes->devicePointer = const_cast<void*>(data);
  return cudaSuccess;
}

// As on a GPU, a copy from pageable memory takes the data at once. One to it, or within host
// memory, waits for the stream.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  const unsigned source = type_of(allocations().find(from));
  const unsigned target = type_of(allocations().find(to));
  if (source == 0 && target == CU_MEMORYTYPE_DEVICE) {
    enqueue(stream, [=, taken = std::string(static_cast<const char*>(from), bytes)] {
      std::memcpy(to, taken.data(), bytes);
    });
    return cudaSuccess;
  }
  enqueue(stream, [=] { std::memmove(to, from, bytes); });
  const bool waits =
      target == 0 || (source != CU_MEMORYTYPE_DEVICE && target != CU_MEMORYTYPE_DEVICE);
  return waits && !is_capturing(stream) ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t rows, cudaMemcpyKind kind, cudaStream_t stream) {
  if (width > std::min(to_pitch, from_pitch)) return refuse(cudaErrorInvalidPitchValue);
  for (size_t row = 0; row < rows; ++row) {
    cudaMemcpyAsync(static_cast<char*>(to) + row * to_pitch,
                    static_cast<const char*>(from) + row * from_pitch, width, kind, stream);
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  enqueue(stream, [=] { std::memset(data, value, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemset(void* data, int value, size_t bytes) {
  return cudaMemsetAsync(data, value, bytes, nullptr);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
