#pragma once

#include <ATen/ATen.h>
#include <tutti/tutti.h>

#include <atomic>
#include <memory>
#include <mutex>

namespace tutti::pytorch {

// Tensors in registered memory, on which collectives are zero-copy. Registering is slow, and FSDP2
// asks for a buffer before each call, so blocks are reused until the group ends.
class MemoryPool {
 public:
  struct Block {
    RegisteredMemory memory;
    c10::Stream stream;  // As in PyTorch's allocator, only its own stream may use a block again.
    std::atomic<bool> is_free{false};  // Publishes what the last tensor's users wrote.
  };

  // Collective. All ranks must pass memory of the same block to a call, but they free their tensors
  // at different times. So they agree on a block that is free everywhere, or allocate one.
  std::shared_ptr<Block> take(Communicator& comm, size_t bytes, c10::Stream stream,
                              std::chrono::milliseconds timeout);
  // The tensor frees the block.
  static at::Tensor to_tensor(std::shared_ptr<Block> block, int64_t count,
                              const at::TensorOptions& options);

 private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<Block>> blocks_;
};

}  // namespace tutti::pytorch
