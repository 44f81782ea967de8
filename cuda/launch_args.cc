#include "cuda/launch_args.h"

#include <algorithm>

#include <tutti/cuda/grid.h>

#include "collective/routes/norm_route.h"
#include "core/thresholds.h"
#include "cuda/kernels/local.h"
#include "cuda/kernels/norm.h"

namespace tutti::cuda {

bool is_long(size_t bytes) { return bytes >= thresholds.long_kernel_bytes; }

KernelContext make_context(const Call& call, const StreamOp& stream_op) {
  const auto timeout_ns = std::chrono::nanoseconds(call.timeout).count();
  return {call.sequence, stream_op.completion_id, static_cast<uint64_t>(timeout_ns),
          stream_op.status, stream_op.replay};
}

CollArgs make_coll_args(const Call& call, const Plan& plan, const StreamOp& stream_op) {
  CollArgs args{make_context(call, stream_op),
                plan,
                plan.in,
                plan.out,
                plan.reduction,
                plan.factor,
                call.signature,
                is_long(plan.bytes),
                is_float(call.type),
                {}};
  if (plan.bounds != nullptr) std::copy_n(plan.bounds, plan.ranks + 1, args.bounds);
  return args;
}

PeerPtrs peer_ptrs_of(const Plan& plan) {
  PeerPtrs ptrs{};
  std::copy(plan.whole.in_region->peer_data.begin(), plan.whole.in_region->peer_data.end(),
            ptrs.in);
  std::copy(plan.whole.out_region->peer_data.begin(), plan.whole.out_region->peer_data.end(),
            ptrs.out);
  return ptrs;
}

unsigned max_blocks_for(int device, const Settings& settings, double wanted) {
  int processors = 0;
  TUTTI_CHECK(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
  const int blocks = std::max(1, static_cast<int>(processors * wanted));
  return settings.max_blocks > 0 ? std::min(blocks, settings.max_blocks) : blocks;
}

void queue_adjusted_copy(std::byte* to, const std::byte* from, size_t bytes,
                         const Reduction& reduction, double factor, unsigned blocks,
                         cudaStream_t stream) {
  if (factor == 1 && reduction.divisor == 1) return queue_copy(to, from, bytes, stream);
  launch_local_reduce({{const_cast<std::byte*>(from), to}, 1, 1, 1, bytes, reduction, factor},
                      blocks_for(bytes, kMinBlockBytes, blocks), stream);
}

void queue_local_norm(const Call& call, const Plan& plan, const StreamOp& stream_op) {
  plan.log_dispatch(call,
                    {kLocalRoute, "", "local_norm", local_norm_blocks(call.count / call.counts)});
  launch_local_norm(norm_args_of(call, plan), stream_op.stream);
  stream_op.signal_completion();
}

}  // namespace tutti::cuda
