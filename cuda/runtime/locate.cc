#include "cuda/runtime/locate.h"

#include <link.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>

#include <tutti/cuda/device.h>

#include "cuda/runtime/driver.h"

namespace tutti::cuda {
namespace {

// The system call reads 8 bytes before it refuses its first argument, on a kernel of any age.
bool host_can_read(const void* pointer) {
  const CUdeviceptr word = address_of(pointer) / 8 * 8;
  return syscall(SYS_rt_sigprocmask, -1, word, nullptr, 8) != 0 && errno == EINVAL;
}

// The driver does not know memory allocated during a graph capture until the graph runs. Such
// memory differs from host memory in that the host cannot read it.
Location locate_unknown(const void* pointer, StreamView stream) {
  auto capture = cudaStreamCaptureStatusNone;
  if (!stream.is_set() || cudaStreamIsCapturing(stream.get(), &capture) != cudaSuccess ||
      capture == cudaStreamCaptureStatusNone)
    return Location::host();
  return host_can_read(pointer) ? Location::host()
                                : Location::device(device_of_stream(stream.get()));
}

// Apart from Driver, since host calls need it too, and must work beside a driver of any age.
struct PointerQuery {
  SharedLibrary library{"libcuda.so.1", "locating a buffer"};
  TUTTI_IMPORT(cuPointerGetAttributes);
};

Location ask_driver(const void* pointer, StreamView stream, Range* extent) {
  static const PointerQuery query;
  unsigned type = 0;
  int device = 0;
  unsigned is_managed = 0;
  Range allocation;
  std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                        CU_POINTER_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                        CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  std::array<void*, 5> values{&type, &device, &is_managed, &allocation.begin, &allocation.size};
  // The query fails if the driver is not initialised, and then there is no device memory yet.
  if (query.cuPointerGetAttributes(extent != nullptr ? 5 : 3, attributes.data(), values.data(),
                                   address_of(pointer)) != CUDA_SUCCESS ||
      type == 0)
    return locate_unknown(pointer, stream);
  if (extent != nullptr) *extent = allocation;
  // Every GPU can use managed memory. The driver names the one that was current at its allocation.
  if (is_managed != 0 && stream.is_set()) device = device_of_stream(stream.get());
  return type == CU_MEMORYTYPE_DEVICE ? Location::device(device) : Location::host();
}

}  // namespace

// Repeats the dlopen only when the dynamic loader has loaded another object since the last try.
bool driver_is_loaded() {
  static std::atomic<bool> loaded{false};
  static std::atomic<unsigned long long> absent_at{0};
  if (loaded.load(std::memory_order_relaxed)) return true;
  unsigned long long adds = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* count) {
        *static_cast<unsigned long long*>(count) = info->dlpi_adds;
        return 1;
      },
      &adds);
  if (adds == absent_at.load(std::memory_order_relaxed)) return false;
  if (dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD) != nullptr) return loaded = true;
  absent_at = adds;
  return false;
}

Location locate(const void* pointer, StreamView stream) {
  return driver_is_loaded() ? ask_driver(pointer, stream, nullptr) : Location::host();
}

Location Locator::ask(const void* pointer, bool with_extent) {
  const bool may_be_on_device = driver_is_loaded();
  known_ = {0, may_be_on_device ? 0 : SIZE_MAX};
  if (!may_be_on_device) return Location::host();
  return ask_driver(pointer, stream_, with_extent ? &known_ : nullptr);
}

}  // namespace tutti::cuda
