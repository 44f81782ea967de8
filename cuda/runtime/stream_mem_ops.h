#pragma once

// Words in pinned host memory, through which streams, kernels and threads tell each other how far
// they are. A stream's wait has no timeout, but a thread can always end it by writing the word.

#include <sys/mman.h>

#include <array>
#include <atomic>

#include <tutti/cuda/memory.h>

#include "cuda/runtime/driver.h"
#include "transport/shm/segment.h"

namespace tutti::cuda {

// Above every value that is waited for.
inline constexpr uint64_t kReleased = uint64_t{1} << 62;

inline uint64_t read(const uint64_t& word) {
  return std::atomic_ref(const_cast<uint64_t&>(word)).load(std::memory_order_acquire);
}
inline void write(uint64_t& word, uint64_t value) {
  std::atomic_ref(word).store(value, std::memory_order_release);
}

// Host pages that every GPU can reach, at the host's addresses, and that hold a T.
template <class T>
class Pinned {
 public:
  // A device must be current.
  explicit Pinned(Mapping pages = Mapping(sizeof(T)))
      : pages_(std::move(pages)),
        pinned_(pages_.data(), pages_.size(), cudaHostRegisterPortable | cudaHostRegisterMapped) {
    // After a fork, a write could otherwise move this process to a copy that the GPU does not see.
    madvise(pages_.data(), pages_.size(), MADV_DONTFORK);
    void* seen = nullptr;
    TUTTI_CHECK(cudaHostGetDevicePointer(&seen, pages_.data(), 0));
    if (seen != pages_.data())
      fail(ErrorCode::cuda, "this GPU does not see pinned memory at its host address");
  }

  T* get() const { return pages_.as<T>(); }
  T* operator->() const { return get(); }
  T& operator*() const { return *get(); }
  // The pages stay, for the host alone.
  void unpin() { pinned_ = PinnedRange(); }

 private:
  Mapping pages_;
  PinnedRange pinned_;
};

// Writes and waits that a stream does in order, queued by one call. They use no part of the GPU
// that processes take turns on.
class StreamMemOps {
 public:
  // All earlier work on the stream is visible before the word is.
  StreamMemOps& write(uint64_t& word, uint64_t value) {
    auto& operation = operations_.at(count_++).writeValue = {};
    operation.operation = CU_STREAM_MEM_OP_WRITE_VALUE_64;
    operation.address = address_of(&word);
    operation.value64 = value;
    return *this;
  }
  StreamMemOps& wait(const uint64_t& word, uint64_t at_least) {
    auto& operation = operations_.at(count_++).waitValue = {};
    operation.operation = CU_STREAM_MEM_OP_WAIT_VALUE_64;
    operation.address = address_of(&word);
    operation.value64 = at_least;
    operation.flags = CU_STREAM_WAIT_VALUE_GEQ;
    return *this;
  }

  void queue(cudaStream_t stream) {
    if (count_ > 0) TUTTI_CHECK(driver().cuStreamBatchMemOp(stream, count_, operations_.data(), 0));
  }

 private:
  std::array<CUstreamBatchMemOpParams, 10> operations_;
  unsigned count_ = 0;
};

inline void queue_copy(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  if (bytes > 0 && to != from)
    TUTTI_CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
}

}  // namespace tutti::cuda
