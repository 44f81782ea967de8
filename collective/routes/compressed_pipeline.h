#pragma once

#include "collective/schedules/executor.h"

namespace tutti {

// Runs a compressed allreduce, reduce-scatter, allgather or broadcast over transports.
//
// The data has a part for each owner. Sources encode their inputs and send each part straight to
// its owner, who adds them up, encodes the sum, and sends it straight to all ranks. So no value is
// encoded more than twice. The owner too keeps only what it encoded, so all get the same bits.
//
// The parts go in chunks. Round t has all five stages, each on another chunk, and does the three
// local ones while the transfers are under way:
//
//   encode t    scatter t - 1    combine t - 2    gather t - 3    decode t - 4
class CompressedPipeline final : private Executor::Meanwhile {
 public:
  explicit CompressedPipeline(Executor& executor) : executor_(executor) {}

  // `rank` is this rank's index in the plan's team.
  void run(const Call& call, const Plan& plan, int rank);

 private:
  // Each area of the scratch memory has a slot for every rank, for even chunks and for odd ones.
  enum class Area : uint8_t { outgoing, incoming, results };
  static constexpr size_t kAreas = 3;
  static constexpr ptrdiff_t kStages = 5;

  bool scatters() const { return plan_->from != Role::owner; }
  bool gathers() const { return plan_->to == Role::all; }
  bool is_broadcast_root(int rank) const { return plan_->is_broadcast() && rank == plan_->root; }
  Range part(int owner) const;
  Range chunk(int owner, ptrdiff_t index) const;
  Range message(Area area, int slot, int owner, ptrdiff_t index) const;
  std::byte* data_of(Area area, int slot, ptrdiff_t index);

  void add_transfers();
  bool step() override;
  void encode(int owner, ptrdiff_t index);
  void combine(int piece, ptrdiff_t index);
  void decode(int owner, ptrdiff_t index);
  void encode_input(Range range, std::byte* encoded, std::byte* decoded);

  Executor& executor_;
  Schedule schedule_;
  std::vector<std::byte> scratch_;
  std::vector<std::byte> scaled_;
  std::vector<const std::byte*> sources_;

  // Of the current call.
  const Plan* plan_ = nullptr;
  int rank_ = 0;
  size_t block_bytes_ = 0;  // These two are of plain elements.
  size_t chunk_bytes_ = 0;
  size_t slot_bytes_ = 0;
  ptrdiff_t round_ = 0;
  int steps_ = 0;  // Of the round's local work, which has one for each rank.
};

}  // namespace tutti
