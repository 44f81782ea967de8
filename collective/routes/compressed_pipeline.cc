#include "collective/routes/compressed_pipeline.h"

#include <algorithm>

#include "core/compression.h"
#include "core/thresholds.h"

namespace tutti {

void CompressedPipeline::run(const Call& call, const Plan& plan, int rank) {
  plan_ = &plan;
  rank_ = rank;
  block_bytes_ = kBlockElements * plan.unit;
  const size_t ranks = plan.ranks;
  size_t longest = 0;
  for (int owner = 0; owner < plan.ranks; ++owner) longest = std::max(longest, part(owner).size);
  if (longest == 0) return;
  const size_t budget =
      std::min(ranks, thresholds.max_scratch_messages) * thresholds.compressed_message_bytes;
  chunk_bytes_ = round_up(std::min(longest, divide_up(budget, ranks)), block_bytes_);
  slot_bytes_ = round_up(encoded_bytes(plan.compression, chunk_bytes_ / plan.unit), kCacheLine);
  scratch_.resize(std::max(scratch_.size(), kAreas * 2 * ranks * slot_bytes_));

  const auto chunks = static_cast<ptrdiff_t>(divide_up(longest, chunk_bytes_));
  for (round_ = 0; round_ < chunks + kStages - 1; ++round_) {
    steps_ = 0;
    add_transfers();
    executor_.run(call, plan, schedule_, {scratch_.data(), scratch_.data()}, this);
    while (step()) {
    }
  }
}

// In the buffer that holds all parts. All bytes of a broadcast leave the root once anyway, so the
// root owns none.
Range CompressedPipeline::part(int owner) const {
  if (plan_->has_parts()) return plan_->part(owner);
  const Range whole{0, plan_->bytes};
  if (plan_->reduces()) return whole.shard(owner, plan_->ranks, block_bytes_);
  if (owner == plan_->root) return {};
  return whole.shard(owner > plan_->root ? owner - 1 : owner, plan_->ranks - 1, block_bytes_);
}

// Empty before the part's first chunk and after its last.
Range CompressedPipeline::chunk(int owner, ptrdiff_t index) const {
  if (index < 0) return {};
  const Range whole = part(owner);
  const size_t at = index * chunk_bytes_;
  return {whole.begin + at, Range::clip(whole.size, at, chunk_bytes_)};
}

// Where a slot holds the encoded chunk `index` of `owner`.
Range CompressedPipeline::message(Area area, int slot, int owner, ptrdiff_t index) const {
  const size_t row = static_cast<size_t>(area) * 2 + (index & 1);
  return {(row * plan_->ranks + slot) * slot_bytes_,
          encoded_bytes(plan_->compression, chunk(owner, index).size / plan_->unit)};
}

std::byte* CompressedPipeline::data_of(Area area, int slot, ptrdiff_t index) {
  return scratch_.data() + message(area, slot, slot, index).begin;
}

void CompressedPipeline::add_transfers() {
  schedule_.clear();
  schedule_.round();
  for (int distance = 1; distance < plan_->ranks; ++distance) {
    const int target = (rank_ + distance) % plan_->ranks;
    const int source = (rank_ + plan_->ranks - distance) % plan_->ranks;
    if (scatters() && plan_->is_source(rank_))
      schedule_.send(target, message(Area::outgoing, target, target, round_ - 1));
    if (scatters() && plan_->is_source(source))
      schedule_.receive(source, message(Area::incoming, source, rank_, round_ - 1));
    if (gathers() && !is_broadcast_root(target))
      schedule_.send(target, message(Area::results, rank_, rank_, round_ - 3));
    if (gathers() && !is_broadcast_root(rank_))
      schedule_.receive(source, message(Area::results, source, source, round_ - 3));
  }
}

bool CompressedPipeline::step() {
  if (steps_ == plan_->ranks) return false;
  const int other = steps_++;
  if (other != rank_) encode(other, round_);
  combine(other, round_ - 2);
  if (other != rank_) decode(other, round_ - 4);
  return true;
}

void CompressedPipeline::encode(int owner, ptrdiff_t index) {
  const Range range = chunk(owner, index);
  if (range.size == 0 || !scatters() || !plan_->is_source(rank_)) return;
  encode_input(range, data_of(Area::outgoing, owner, index),
               plan_->is_broadcast() ? plan_->out + range.begin : nullptr);
}

// One of `ranks` pieces of this rank's own chunk.
void CompressedPipeline::combine(int piece, ptrdiff_t index) {
  const Plan& plan = *plan_;
  const Range own = chunk(rank_, index);
  const Range range = own.shard(piece, plan.ranks, block_bytes_);
  if (range.size == 0) return;
  const size_t count = range.size / plan.unit;
  const size_t encoded_at = encoded_bytes(plan.compression, (range.begin - own.begin) / plan.unit);
  const size_t in_part = range.begin - part(rank_).begin;
  std::byte* result = gathers() ? data_of(Area::results, rank_, index) + encoded_at : nullptr;
  std::byte* out = plan.out + (gathers() ? range.begin : in_part);
  if (!scatters()) return encode_input({in_part, range.size}, result, out);

  sources_.clear();
  for (int source = 0; source < plan.ranks; ++source) {
    std::byte* encoded = data_of(Area::incoming, source, index) + encoded_at;
    if (source == rank_ && plan.reduces()) encode_input(range, encoded, nullptr);
    if (plan.is_source(source)) sources_.push_back(encoded);
  }
  // A broadcast is passed on as it came.
  if (!plan.reduces())
    copy_bytes(std::exchange(result, nullptr), sources_[0], encoded_bytes(plan.compression, count));
  compress({plan.compression, plan.reduction, count, nullptr, sources_.data(), sources_.size(),
            result, out});
}

void CompressedPipeline::decode(int owner, ptrdiff_t index) {
  const Range range = chunk(owner, index);
  if (range.size == 0 || !gathers() || is_broadcast_root(rank_)) return;
  const std::byte* encoded = data_of(Area::results, owner, index);
  compress({plan_->compression, Reduction{plan_->reduction.type}, range.size / plan_->unit, nullptr,
            &encoded, 1, nullptr, plan_->out + range.begin});
}

// `decoded` may be null.
void CompressedPipeline::encode_input(Range range, std::byte* encoded, std::byte* decoded) {
  const std::byte* from = plan_->in + range.begin;
  if (plan_->factor != 1) {
    scaled_.resize(std::max(scaled_.size(), range.size));
    plan_->load(range.begin, scaled_.data(), range.size);
    from = scaled_.data();
  }
  compress({plan_->compression, plan_->reduction, range.size / plan_->unit, from, nullptr, 0,
            encoded, decoded});
}

}  // namespace tutti
