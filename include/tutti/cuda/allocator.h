#pragma once

// Stream-ordered temporary device memory, from an allocator that the program can replace.

#include <cstddef>
#include <memory>
#include <utility>

#include <tutti/cuda/copy.h>
#include <tutti/cuda/device.h>

namespace tutti::cuda {

/// Supplies temporary device memory in stream order: it is valid for work queued on `stream`
/// between the two calls. Implement it over a framework's caching allocator.
class TUTTI_API Allocator {
 public:
  virtual ~Allocator() = default;
  virtual void* allocate(std::size_t bytes, int device, StreamView stream) = 0;
  virtual void deallocate(void* data, std::size_t bytes, int device,
                          StreamView stream) noexcept = 0;
};

/// The process's allocator. At first, and after setting null, that is cudaMallocAsync.
TUTTI_API std::shared_ptr<Allocator> allocator();
TUTTI_API void set_allocator(std::shared_ptr<Allocator> allocator);

/// Gives memory back to the allocator that it came from.
struct Deleter {
  std::shared_ptr<Allocator> source;
  std::size_t bytes = 0;
  int device = 0;
  StreamView stream;

  void operator()(void* data) const noexcept { source->deallocate(data, bytes, device, stream); }
};

template <class T>
std::unique_ptr<T[], Deleter> allocate_temporary(std::size_t count, int device, StreamView stream) {
  Deleter deleter{allocator(), detail::bytes_of(count, sizeof(T)), device, stream};
  T* data = static_cast<T*>(deleter.source->allocate(deleter.bytes, device, stream));
  return {data, std::move(deleter)};
}

/// For Thrust's temporaries: `thrust::cuda::par(ThrustAllocator(stream)).on(stream)`.
class ThrustAllocator {
 public:
  using value_type = char;

  explicit ThrustAllocator(StreamView stream, int device = current_device())
      : device_(device), stream_(stream) {}

  char* allocate(std::size_t bytes) {
    return static_cast<char*>(source_->allocate(bytes, device_, stream_));
  }
  void deallocate(char* data, std::size_t bytes) noexcept {
    source_->deallocate(data, bytes, device_, stream_);
  }

 private:
  std::shared_ptr<Allocator> source_ = allocator();
  int device_;
  StreamView stream_;
};

}  // namespace tutti::cuda
