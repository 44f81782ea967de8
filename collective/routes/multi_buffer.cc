#include "collective/routes/multi_buffer.h"

#include <algorithm>

#include "core/thresholds.h"

namespace tutti {
namespace {

// Copies between `Width` and twice as many bytes, as two moves that may overlap.
template <size_t Width>
void copy_ends(std::byte* to, const std::byte* from, size_t bytes) {
  std::memcpy(to, from, Width);
  std::memcpy(to + bytes - Width, from + bytes - Width, Width);
}

// For the smallest buffers, a call to memcpy takes longer than the copy.
void copy_buffer(std::byte* to, const std::byte* from, size_t bytes) {
  if (bytes >= 16 && bytes <= 32) return copy_ends<16>(to, from, bytes);
  if (bytes >= 8 && bytes < 16) return copy_ends<8>(to, from, bytes);
  if (bytes >= 4 && bytes < 8) return copy_ends<4>(to, from, bytes);
  copy_bytes(to, from, bytes);
}

}  // namespace

void ReplicaRoute::run(const Call& call, const Plan& plan) {
  const bool fused = plan.reduces() && plan.ranks == 1 && plan.factor == 1;
  const size_t lead = plan.root == rank_ ? plan.whole.root_buffer : 0;
  const Reduction own =
      fused ? plan.reduction
            : plan.reduction.partial(static_cast<uint32_t>(plan.whole.buffers.size()));
  Plan across_ranks = plan;
  across_ranks.reduction = plan.reduction.after(own);
  const size_t chunk_bytes = thresholds.replica_chunk_bytes;
  for (size_t at = 0; at < plan.bytes; at += chunk_bytes) {
    const size_t size = Range::clip(plan.bytes, at, chunk_bytes);
    addresses_.clear();
    for (const BufferRef& buffer : plan.whole.buffers) addresses_.push_back(buffer.data + at);
    const std::span<const std::byte* const> sources(addresses_.data(), addresses_.size());
    if (plan.reduces())
      plan.reduce(sources, std::span(addresses_).first(fused ? addresses_.size() : 1), size, own);
    if (fused) continue;
    ranks_.run(call, in_place_on(across_ranks, addresses_[lead], size));
    reduce_into(Reduction{}, sources.subspan(lead, 1), addresses_, size);
  }
}

void BatchRoute::run(const Call& call, const Plan& plan) {
  const Packing limits{thresholds.unpacked_bytes, thresholds.pack_bytes, SIZE_MAX, 1};
  for_each_pack(plan.whole.buffers, limits, [&](std::span<const BufferRef> buffers, size_t bytes) {
    if (buffers.size() == 1) return ranks_.run(call, in_place_on(plan, buffers[0].data, bytes));
    if (ranks_.run_unpacked(call, in_place_on(plan, nullptr, bytes), buffers)) return;
    if (packed_.size() < bytes) packed_.resize(bytes);
    std::byte* next = packed_.data();
    for (const BufferRef& buffer : buffers)
      copy_buffer(std::exchange(next, next + buffer.bytes), buffer.data, buffer.bytes);
    ranks_.run(call, in_place_on(plan, packed_.data(), bytes));
    next = packed_.data();
    for (const BufferRef& buffer : buffers)
      copy_buffer(buffer.data, std::exchange(next, next + buffer.bytes), buffer.bytes);
  });
}

}  // namespace tutti
