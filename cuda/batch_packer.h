#pragma once

#include "collective/routes/multi_buffer.h"
#include "cuda/kernels/local.h"
#include "cuda/setup/route_choice.h"

namespace tutti::cuda {

// A batch on a route that has no kernel for it. Small buffers share an allreduce: one kernel packs
// them before it, and one unpacks them after.
struct BatchPacker {
  std::byte* pack_buffer;  // Of Budget::kPage bytes. If null, each buffer has its own allreduce.
  unsigned max_blocks;
  cudaStream_t stream;

  // `allreduce(plan)` queues one on the stream.
  template <class Allreduce>
  void queue(const Call& call, const Plan& plan, std::span<const BufferRef> buffers,
             Allreduce allreduce) const {
    const Packing limits{pack_buffer != nullptr ? Budget::kPage / 2 : 0, Budget::kPage,
                         kMaxBatchBuffers, CollShape::kAlignment};
    for_each_pack(buffers, limits, [&](std::span<const BufferRef> pack, size_t bytes) {
      if (pack.size() == 1) return allreduce(in_place_on(plan, pack[0].data, bytes));
      PackArgs args = args_of(pack);
      const unsigned blocks = std::min<size_t>(
          pack.size() * divide_up(bytes / pack.size() + 1, kMinBlockBytes), max_blocks);
      plan.log_dispatch(call, {kLocalRoute, "", "pack", blocks});
      launch_pack(args, blocks, stream);
      allreduce(in_place_on(plan, pack_buffer, bytes));
      args.unpack = true;
      launch_pack(args, blocks, stream);
    });
  }

  PackArgs args_of(std::span<const BufferRef> pack) const {
    PackArgs args{};
    args.packed = pack_buffer;
    for (uint32_t offset = 0; const BufferRef& buffer : pack) {
      args.buffers[args.count] = buffer.data;
      args.sizes[args.count] = static_cast<uint32_t>(buffer.bytes);
      args.offsets[args.count++] =
          std::exchange(offset, offset + round_up(buffer.bytes, CollShape::kAlignment));
    }
    return args;
  }
};

}  // namespace tutti::cuda
