#include "collective/routes/multi_buffer.h"

#include <algorithm>

#include "core/thresholds.h"

namespace tutti {

void ReplicaRoute::run(const Call& call, const Plan& plan) {
  const bool fused = plan.reduces() && plan.ranks == 1 && plan.factor == 1;
  const size_t lead = plan.root == rank_ ? plan.root_piece : 0;
  const Reduction own =
      fused ? plan.reduction : plan.reduction.partial(static_cast<uint32_t>(plan.pieces.size()));
  Plan between = plan;
  between.reduction = plan.reduction.after(own);
  // By windows, so that the three stages find the data in cache.
  const size_t window = 4 * tuning.message_bytes;
  for (size_t at = 0; at < plan.bytes; at += window) {
    const size_t size = Range::clip(plan.bytes, at, window);
    buffers_.clear();
    for (const Piece& piece : plan.pieces) buffers_.push_back(piece.data + at);
    const std::span<const std::byte* const> sources(buffers_.data(), buffers_.size());
    if (plan.reduces())
      plan.fold(sources, std::span(buffers_).first(fused ? buffers_.size() : 1), size, own);
    if (fused) continue;
    ranks_.run(call, in_place_on(between, buffers_[lead], size));
    fold_into(Reduction{}, sources.subspan(lead, 1), buffers_, size);
  }
}

void BatchRoute::run(const Call& call, const Plan& plan) {
  const Packing limits{tuning.message_bytes / 16, tuning.message_bytes, SIZE_MAX, 1};
  for_each_pack(plan.pieces, limits, [&](std::span<const Piece> pieces, size_t bytes) {
    if (pieces.size() == 1) return ranks_.run(call, in_place_on(plan, pieces[0].data, bytes));
    if (packed_.size() < bytes) packed_.resize(bytes);
    std::byte* next = packed_.data();
    for (const Piece& piece : pieces) next = std::copy_n(piece.data, piece.bytes, next);
    ranks_.run(call, in_place_on(plan, packed_.data(), bytes));
    next = packed_.data();
    for (const Piece& piece : pieces)
      std::copy_n(std::exchange(next, next + piece.bytes), piece.bytes, piece.data);
  });
}

}  // namespace tutti
