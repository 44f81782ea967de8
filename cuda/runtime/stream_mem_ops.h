#pragma once

// Words in pinned host memory, through which streams, kernels and threads report their progress to
// each other. A stream's wait has no timeout, but a thread can always end it by writing the word.

#include <array>
#include <atomic>

#include <tutti/cuda/stream.h>

#include "core/thresholds.h"
#include "cuda/kernels/context.h"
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

inline void release(StreamFlag& flag) {
  std::atomic_ref(flag.is_released).store(1, std::memory_order_release);
}

// A batch of stream memory operations, which the stream runs in order. On a GPU that processes
// share, they need no time slice.
class StreamMemOps {
 public:
  // Not `= default`, with which `StreamMemOps()` would first zero all the operations.
  StreamMemOps() {}  // NOLINT(modernize-use-equals-default,*-member-init)

  // All earlier work on the stream is visible before the word is.
  StreamMemOps& write(uint64_t& word, uint64_t value) {
    auto& operation = add().writeValue = {};
    operation.operation = CU_STREAM_MEM_OP_WRITE_VALUE_64;
    operation.address = address_of(&word);
    operation.value64 = value;
    return *this;
  }
  StreamMemOps& wait(const uint64_t& word, uint64_t at_least) {
    auto& operation = add().waitValue = {};
    operation.operation = CU_STREAM_MEM_OP_WAIT_VALUE_64;
    operation.address = address_of(&word);
    operation.value64 = at_least;
    operation.flags = CU_STREAM_WAIT_VALUE_GEQ;
    return *this;
  }

  // Waits until the flag is set, and clears it.
  StreamMemOps& take(StreamFlag& flag) {
    wait(reinterpret_cast<const uint64_t&>(flag), 1);
    auto& operation = add().writeValue = {};
    operation.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
    operation.address = address_of(&flag.value);
    return *this;
  }

  // Leaves the batch empty.
  void queue(cudaStream_t stream) {
    if (const unsigned count = std::exchange(count_, 0))
      TUTTI_CHECK(driver().cuStreamBatchMemOp(stream, count, operations_.data(), 0));
  }

 private:
  CUstreamBatchMemOpParams& add() { return operations_.at(count_++); }

  // Enough for a send and a receive with each rank on one GPU.
  std::array<CUstreamBatchMemOpParams, 6 * kMaxRanksPerGpu> operations_;
  unsigned count_ = 0;
};

// For set-up: returns once the memory is zero.
inline void clear(void* data, size_t bytes, const Stream& stream) {
  TUTTI_CHECK(cudaMemsetAsync(data, 0, bytes, stream.get()));
  stream.synchronize();
}

inline void queue_copy(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  if (bytes > 0 && to != from)
    TUTTI_CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
}

// From pinned memory to the device, with no need of this process's time slice. CUDA runs a short
// copy as a kernel, but never one of several rows. Two of those, of two rows each, can cover any
// size from 6 bytes on, and 4.
inline void queue_copy_by_engine(std::byte* to, const std::byte* from, size_t bytes,
                                 cudaStream_t stream) {
  if (bytes > thresholds.kernel_copy_bytes || (bytes < 6 && bytes != 4))
    return queue_copy(to, from, bytes, stream);
  const size_t width = divide_up(bytes, 4);
  const size_t pitch = std::max(width + 1, bytes - 2 * width);
  for (const size_t at : {size_t{0}, bytes - pitch - width})
    TUTTI_CHECK(
        cudaMemcpy2DAsync(to + at, pitch, from + at, pitch, width, 2, cudaMemcpyDefault, stream));
}

}  // namespace tutti::cuda
