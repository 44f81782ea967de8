#include <tutti/cuda/allocator.h>

#include <mutex>

#include "cuda/runtime/driver.h"

namespace tutti::cuda {
namespace {

class PoolAllocator final : public Allocator {
  void* allocate(size_t bytes, int device, StreamView stream) override {
    const DeviceScope scope(device);
    void* data = nullptr;
    const cudaError_t status = cudaMallocAsync(&data, bytes, stream.get());
    if (!StatusTraits<cudaError_t>::ok(status) && status == cudaErrorMemoryAllocation)
      throw_out_of_memory(bytes, device);
    TUTTI_CHECK_WITH(status, fmt::format("allocating {} bytes", bytes));
    return data;
  }

  void deallocate(void* data, size_t /*bytes*/, int device, StreamView stream) noexcept override {
    using Block = std::pair<void*, cudaStream_t>;
    Block block{data, stream.get()};
    clean_up_on(
        device,
        [](void* it) {
          cudaFreeAsync(static_cast<Block*>(it)->first, static_cast<Block*>(it)->second);
        },
        &block);
  }
};

// Installs `next` if there is one, and returns the allocator.
std::shared_ptr<Allocator> installed(std::optional<std::shared_ptr<Allocator>> next) {
  static std::mutex mutex;
  static auto& current = *new std::shared_ptr<Allocator>;  // An exit handler may need it.
  const std::lock_guard lock(mutex);
  if (next) current.swap(*next);
  if (!current) current = std::make_shared<PoolAllocator>();
  return current;
}

}  // namespace

std::shared_ptr<Allocator> allocator() { return installed(std::nullopt); }

void set_allocator(std::shared_ptr<Allocator> allocator) { installed(std::move(allocator)); }

}  // namespace tutti::cuda
