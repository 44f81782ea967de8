#pragma once

// Words in pinned host memory, through which streams, kernels and threads report their progress to
// each other. A stream's wait has no timeout, but a thread can always end it by writing the word.

#include <array>
#include <atomic>

#include "cuda/runtime/driver.h"
#include "cuda/runtime/pinned.h"

namespace tutti::cuda {

// Above every value that is waited for, so writing it ends all waits on a word.
inline constexpr uint64_t kReleased = uint64_t{1} << 62;

inline uint64_t read(const uint64_t& word) {
  return std::atomic_ref(const_cast<uint64_t&>(word)).load(std::memory_order_acquire);
}
inline void write(uint64_t& word, uint64_t value) {
  std::atomic_ref(word).store(value, std::memory_order_release);
}

// A batch of stream memory operations, which the stream runs in order. On a GPU that processes
// share, they need no time slice.
class StreamMemOps {
 public:
  static constexpr int kCapacity = 10;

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
  std::array<CUstreamBatchMemOpParams, kCapacity> operations_;
  unsigned count_ = 0;
};

inline void queue_copy(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  if (bytes > 0 && to != from)
    TUTTI_CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
}

}  // namespace tutti::cuda
