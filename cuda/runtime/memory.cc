#include <tutti/cuda/memory.h>

#include <unistd.h>

#include <array>

#include "core/types.h"
#include "cuda/runtime/driver.h"

namespace tutti::cuda {
namespace {

struct Kind {
  unsigned type = 0;  // A CUmemorytype, or 0 for memory that CUDA does not know.
  int device = 0;
  unsigned managed = 0;

  explicit Kind(const void* pointer) {
    std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                          CU_POINTER_ATTRIBUTE_IS_MANAGED};
    std::array<void*, 3> values{&type, &device, &managed};
    require_device(0);
    TUTTI_CHECK(driver().cuPointerGetAttributes(attributes.size(), attributes.data(), values.data(),
                                                address_of(pointer)));
  }

  std::string describe() const {
    return type == CU_MEMORYTYPE_DEVICE ? fmt::format("on GPU {}", device)
           : type == CU_MEMORYTYPE_HOST ? "in pinned host memory"
                                        : "in ordinary host memory";
  }
};

Kind require_side(const void* pointer, bool on_device, const char* role) {
  if (pointer == nullptr) throw_invalid("the {} of a copy is null", role);
  const Kind kind(pointer);
  if (kind.managed == 0 && (kind.type == CU_MEMORYTYPE_DEVICE) != on_device) {
    throw_invalid("the {} of a copy ({}) is {}, not on {}", role, pointer, kind.describe(),
                  on_device ? "a GPU" : "the host");
  }
  return kind;
}

}  // namespace

size_t detail::bytes_of(size_t count, size_t element) {
  if (count > PTRDIFF_MAX / element)
    throw_invalid("{} elements of {} bytes are more than memory can hold", count, element);
  return count * element;
}

void detail::copy(void* to, bool to_device, const void* from, bool from_device, size_t bytes,
                  StreamView stream) {
  if (bytes == 0) return;
  const Kind target = require_side(to, to_device, "destination");
  const Kind source = require_side(from, from_device, "source");
  const DeviceScope scope(to_device ? target.device : source.device);
  TUTTI_CHECK_WITH(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream.get()),
                   fmt::format("{} bytes", bytes));
  if (!stream.is_set()) TUTTI_CHECK(cudaStreamSynchronize(nullptr));
}

void* detail::allocate(Location where, size_t bytes) {
  if (bytes == 0) return nullptr;
  const DeviceScope scope(where.is_device() ? where.index() : current_device());
  void* data = nullptr;
  const cudaError_t status = where.is_device() ? cudaMalloc(&data, bytes)
                                               : cudaHostAlloc(&data, bytes, cudaHostAllocPortable);
  if (status == cudaErrorMemoryAllocation && where.is_device()) {
    cudaGetLastError();
    throw_out_of_memory(bytes, where.index());
  }
  TUTTI_CHECK_WITH(status, fmt::format("allocating {} bytes", bytes));
  return data;
}

void detail::deallocate(bool on_device, void* data) noexcept {
  try {
    clean_up_on(
        Kind(data).device,
        on_device ? +[](void* memory) { cudaFree(memory); }
                  : +[](void* memory) { cudaFreeHost(memory); },
        data);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the driver is shutting down, and frees it all.
  }
}

void detail::require_location(const void* data, Location where) {
  if (where.is_device()) require_device(where.index());
  const Kind kind(data);
  if (where.is_device() ? kind.type == CU_MEMORYTYPE_DEVICE && kind.device == where.index()
                        : kind.type == CU_MEMORYTYPE_HOST)
    return;
  throw_invalid("the pointer {} is {}, not {}", data, kind.describe(),
                where.is_device() ? fmt::format("on GPU {}", where.index()) : "pinned");
}

PinnedRange::PinnedRange(void* data, size_t bytes, unsigned flags, size_t block) {
  if (bytes == 0) return;
  if (data == nullptr) throw_invalid("the range to pin is null, but has {} bytes", bytes);
  if (block == 0) throw_invalid("the block size for pinning is 0");
  const int device = current_device();
  const DeviceScope scope(device);
  // Blocks end at page boundaries, since a page can be pinned only once.
  const auto page = static_cast<size_t>(getpagesize());
  const auto start = reinterpret_cast<uintptr_t>(data);
  for (size_t at = 0; at < bytes;) {
    const size_t end =
        std::min(bytes, round_up(start + at + std::min(block, bytes - at), page) - start);
    void* first = static_cast<char*>(data) + at;
    blocks_.emplace_back(nullptr, Unpin{device});
    TUTTI_CHECK_WITH(cudaHostRegister(first, end - at, flags),
                     fmt::format("bytes {} to {} of {}", at, end, bytes));
    blocks_.back().reset(first);
    at = end;
  }
}

void PinnedRange::Unpin::operator()(void* block) const noexcept {
  clean_up_on(
      device, [](void* first) { cudaHostUnregister(first); }, block);
}

}  // namespace tutti::cuda
