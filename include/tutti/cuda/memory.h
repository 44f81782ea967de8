#pragma once

// Owners of device memory and of pinned host memory.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include <tutti/cuda/copy.h>
#include <tutti/cuda/device.h>
#include <tutti/memory.h>

namespace tutti::cuda {
namespace detail {

// Here `Location::host()` means pinned memory.
TUTTI_API void* allocate(Location where, std::size_t bytes);
TUTTI_API void deallocate(bool on_device, void* data) noexcept;
TUTTI_API void require_location(const void* data, Location where);

/// What DeviceBuffer and PinnedBuffer share.
template <class T, bool OnDevice>
class Owner {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  Owner() noexcept = default;
  Owner(Owner&& other) noexcept
      : size_(std::exchange(other.size_, 0)), data_(std::move(other.data_)) {}
  Owner& operator=(Owner&& other) noexcept {
    size_ = std::exchange(other.size_, 0);
    data_ = std::move(other.data_);
    return *this;
  }

  T* data() noexcept { return data_.get(); }
  const T* data() const noexcept { return data_.get(); }
  std::size_t size() const noexcept { return size_; }
  std::size_t bytes() const noexcept { return size_ * sizeof(T); }
  bool empty() const noexcept { return size_ == 0; }

  /// Frees the memory, which waits for the GPU.
  void reset() noexcept { *this = Owner(); }
  /// Hands the memory to the caller, who frees it with cudaFree or cudaFreeHost.
  [[nodiscard]] T* release() noexcept {
    size_ = 0;
    return data_.release();
  }

 protected:
  Owner(Location where, std::size_t size)
      : size_(size), data_(static_cast<T*>(allocate(where, bytes_of(size, sizeof(T))))) {}
  void take(Location where, T* data, std::size_t size) {
    if (bytes_of(size, sizeof(T)) > 0 || data != nullptr) require_location(data, where);
    data_.reset(data);
    size_ = size;
  }

 private:
  struct Free {
    void operator()(T* data) const noexcept { deallocate(OnDevice, data); }
  };
  std::size_t size_ = 0;
  std::unique_ptr<T, Free> data_;
};

}  // namespace detail

/// Owns `size()` elements on one GPU, not initialised. It converts to `tutti::Buffer`.
template <class T>
class DeviceBuffer : public detail::Owner<T, true> {
 public:
  DeviceBuffer() noexcept = default;
  /// If the GPU lacks the memory, the error gives the requested and the free size.
  explicit DeviceBuffer(std::size_t size, int device = current_device())
      : detail::Owner<T, true>(Location::device(device), size), device_(device) {}

  /// Takes over memory from cudaMalloc. If it is not on `device`, throws and takes nothing.
  static DeviceBuffer adopt(T* data, std::size_t size, int device) {
    DeviceBuffer buffer;
    buffer.take(Location::device(device), data, size);
    buffer.device_ = device;
    return buffer;
  }

  int device() const noexcept { return device_; }

  DeviceBuffer clone(StreamView stream = {}) const {
    DeviceBuffer copy(this->size(), device_);
    copy_on_device(copy.data(), this->data(), this->size(), stream);
    return copy;
  }

 private:
  int device_ = 0;
};

/// Owns `size()` elements of pinned host memory, not initialised.
template <class T>
class PinnedBuffer : public detail::Owner<T, false> {
 public:
  PinnedBuffer() noexcept = default;
  explicit PinnedBuffer(std::size_t size) : detail::Owner<T, false>(Location::host(), size) {}

  /// Takes over memory from cudaMallocHost. If it is not pinned, throws and takes nothing.
  static PinnedBuffer adopt(T* data, std::size_t size) {
    PinnedBuffer buffer;
    buffer.take(Location::host(), data, size);
    return buffer;
  }

  T* begin() noexcept { return this->data(); }
  T* end() noexcept { return begin() + this->size(); }
  const T* begin() const noexcept { return this->data(); }
  const T* end() const noexcept { return begin() + this->size(); }
  T& operator[](std::size_t index) noexcept { return begin()[index]; }
  const T& operator[](std::size_t index) const noexcept { return begin()[index]; }

  PinnedBuffer clone() const {
    PinnedBuffer copy(this->size());
    std::copy(begin(), end(), copy.begin());
    return copy;
  }
};

/// Keeps existing host memory pinned. It registers the range block by block, so that other CUDA
/// calls can run in between; one copy must then stay within a block. A failure halfway leaves
/// nothing pinned.
class TUTTI_API PinnedRange {
 public:
  static constexpr std::size_t kDefaultBlock = std::size_t{1} << 30;

  PinnedRange() noexcept = default;
  /// `flags` are cudaHostRegister's.
  PinnedRange(void* data, std::size_t bytes, unsigned flags = cudaHostRegisterDefault,
              std::size_t block = kDefaultBlock);

 private:
  struct Unpin {
    int device;
    void operator()(void* block) const noexcept;
  };
  std::vector<std::unique_ptr<void, Unpin>> blocks_;
};

}  // namespace tutti::cuda
