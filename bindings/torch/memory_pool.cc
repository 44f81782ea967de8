#include "memory_pool.h"

namespace tutti::pytorch {
namespace {

// Sizes are rounded up to this, and a block serves requests down to half its size.
constexpr size_t kBlockGranularity = size_t{64} << 10;

}  // namespace

std::shared_ptr<MemoryPool::Block> MemoryPool::take(Communicator& comm, size_t bytes,
                                                    c10::Stream stream,
                                                    std::chrono::milliseconds timeout) {
  const std::lock_guard lock(mutex_);
  bytes =
      std::max<size_t>(1, (bytes + kBlockGranularity - 1) / kBlockGranularity) * kBlockGranularity;
  std::vector<uint8_t> suits;
  for (const auto& block : blocks_) {
    const size_t room = block->memory.bytes();
    suits.push_back(
        block->is_free && block->stream == stream && bytes <= room && room <= 2 * bytes ? 1 : 0);
  }
  comm.allreduce(suits, {.op = Op::min, .timeout = timeout});
  if (const auto found = std::find(suits.begin(), suits.end(), 1); found != suits.end()) {
    const std::shared_ptr<Block>& block = blocks_[found - suits.begin()];
    block->is_free = false;
    return block;
  }
  const Location where =
      stream.device().is_cpu() ? Location::host() : Location::device(stream.device_index());
  return blocks_.emplace_back(new Block{comm.allocate(bytes, where), stream});
}

at::Tensor MemoryPool::to_tensor(std::shared_ptr<Block> block, int64_t count,
                                 const at::TensorOptions& options) {
  const c10::Device device = block->stream.device();
  void* data = block->memory.data();
  return at::for_blob(data, {count})
      .deleter([block = std::move(block)](void*) { block->is_free = true; })
      .options(options.device(device))
      .target_device(device)
      .make_tensor();
}

}  // namespace tutti::pytorch
