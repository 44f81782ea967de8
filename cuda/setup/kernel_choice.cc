#include "cuda/setup/kernel_choice.h"

#include <algorithm>
#include <bit>

#include <tutti/cuda/grid.h>

#include "cuda/limits.h"

namespace tutti::cuda {
namespace {

// What the rows of the table decide on.
struct KernelQuery {
  const Plan& plan;
  Algorithm forced;
  const PeerLayout& layout;
  const Thresholds& limits;

  // Two shots cut a whole vector into shards. A collective with parts is already cut.
  bool may_shard() const { return !plan.has_parts() && forced != Algorithm::one_shot; }
  bool must_shard() const { return !plan.has_parts() && forced == Algorithm::two_shot; }
  // The most that a rank receives in one shot.
  size_t one_shot_bytes() const { return (plan.ranks - 1) * plan.bytes; }
  // A limit up to which more bytes cost less than a barrier.
  size_t on_link(size_t limit) const {
    return layout.over_pcie ? limit / limits.pcie_divisor : limit;
  }
  size_t ll_limit() const {
    return layout.in_host_memory ? limits.pinned_ll_bytes : on_link(limits.ll_bytes);
  }
  size_t one_shot_limit() const {
    return layout.in_host_memory ? limits.pinned_one_shot_bytes
                                 : on_link(limits.simple_one_shot_bytes);
  }
  bool fits_ll() const { return plan.ranks <= kMaxLlRanks; }
  bool sums_floats() const { return plan.is_allreduce() && plan.reduction.sums_model_floats(); }
  unsigned blocks_for_bytes() const {
    return blocks_for(plan.bytes, kMinBlockBytes, layout.blocks);
  }
};

bool suits_ll_one_shot(const KernelQuery& query) {
  return query.fits_ll() && !query.must_shard() && query.one_shot_bytes() <= query.ll_limit();
}

// It has one step, so each word needs a thread.
bool suits_ll_sum_one_shot(const KernelQuery& query) {
  return suits_ll_one_shot(query) && query.sums_floats() &&
         query.plan.bytes <= query.layout.blocks * kThreads * sizeof(uint64_t);
}

bool may_take_ll_two_shot(const KernelQuery& query) {
  return query.fits_ll() && !query.layout.in_host_memory && query.may_shard() &&
         query.plan.is_allreduce() &&
         query.plan.bytes <= query.on_link(query.limits.ll_two_shot_bytes);
}

bool suits_ll_sum_two_shot(const KernelQuery& query) {
  return may_take_ll_two_shot(query) && query.sums_floats();
}

// Two ranks send the same bytes in one shot as in two.
bool suits_ll_two_shot(const KernelQuery& query) {
  return may_take_ll_two_shot(query) && (query.must_shard() || query.plan.ranks > 2);
}

// Unless ranks send their own parts, zero-copy reads the other GPUs' memory, which is slow over
// PCIe.
bool suits_zero_copy(const KernelQuery& query) {
  if (query.layout.in_host_memory) return false;
  if (query.layout.over_pcie && query.plan.from != Role::owner) return false;
  return query.plan.is_zero_copy() && (query.plan.ranks != 2 || query.must_shard() ||
                                       query.plan.bytes > query.limits.two_rank_zero_copy_bytes);
}

// Shards cost a second step. They save two ranks no bytes, but halve their additions, which pays
// once a call takes several steps anyway.
bool suits_simple_two_shot(const KernelQuery& query) {
  if (query.must_shard()) return true;
  if (!query.may_shard()) return false;
  // In host memory, one shot stores a broadcast once, and each rank loads it once.
  if (query.layout.in_host_memory && (query.plan.is_broadcast() || query.plan.ranks == 2))
    return false;
  if (query.plan.ranks > 2) return query.one_shot_bytes() > query.one_shot_limit();
  return query.plan.reduces() &&
         query.plan.bytes > query.blocks_for_bytes() * query.layout.simple_slot_bytes;
}

bool suits_any(const KernelQuery& /*query*/) { return true; }

// An LL thread sends one 8-byte word in a step, and in two shots one for each rank. Blocks of four
// warps start and end sooner than full ones.
constexpr size_t kLlBlockBytes = 128 * sizeof(uint64_t);
unsigned ll_one_shot_blocks(const KernelQuery& query) {
  return blocks_for(query.plan.bytes, kLlBlockBytes, query.layout.blocks);
}
unsigned ll_two_shot_blocks(const KernelQuery& query) {
  return blocks_for(query.plan.bytes, kLlBlockBytes * query.plan.ranks, query.layout.blocks);
}
unsigned copy_blocks(const KernelQuery& query) { return query.blocks_for_bytes(); }

// A block reads one step's data while it writes the next's, so more steps keep both directions of a
// PCIe link busy.
size_t step_bytes_for(const KernelQuery& query, Algorithm algorithm, unsigned blocks) {
  const size_t slot_bytes = query.layout.simple_slot_bytes;
  if (!query.layout.in_host_memory) return slot_bytes;
  const size_t shards = algorithm == Algorithm::two_shot ? query.plan.ranks : 1;
  const size_t even = query.plan.bytes / (blocks * shards * query.limits.pinned_steps);
  return std::min(slot_bytes, round_up(even + 1, kMinBlockBytes));
}

struct KernelRow {
  PeerKernel kernel;
  const char* name;
  Algorithm algorithm;
  bool (*suits)(const KernelQuery&);
  unsigned (*blocks)(const KernelQuery&);
};

// A call takes the first row that suits it.
constexpr auto kKernelTable = std::to_array<KernelRow>({
    {PeerKernel::ll_sum, "ll_sum", Algorithm::one_shot, suits_ll_sum_one_shot, ll_one_shot_blocks},
    {PeerKernel::ll_sum, "ll_sum", Algorithm::two_shot, suits_ll_sum_two_shot, ll_two_shot_blocks},
    {PeerKernel::ll, "ll", Algorithm::one_shot, suits_ll_one_shot, ll_one_shot_blocks},
    {PeerKernel::ll, "ll", Algorithm::two_shot, suits_ll_two_shot, ll_two_shot_blocks},
    {PeerKernel::zero_copy, "zero_copy", Algorithm::automatic, suits_zero_copy, copy_blocks},
    {PeerKernel::simple, "simple", Algorithm::two_shot, suits_simple_two_shot, copy_blocks},
    {PeerKernel::simple, "simple", Algorithm::one_shot, suits_any, copy_blocks},
});

}  // namespace

KernelChoice choose_kernel(const Plan& plan, Algorithm forced, const PeerLayout& layout,
                           const Thresholds& limits) {
  const KernelQuery query{plan, forced, layout, limits};
  const KernelRow& row = *std::find_if(kKernelTable.begin(), kKernelTable.end(),
                                       [&](const KernelRow& one) { return one.suits(query); });
  const unsigned blocks = row.blocks(query);
  return {row.kernel, row.algorithm, blocks, row.name,
          step_bytes_for(query, row.algorithm, blocks)};
}

std::optional<NormKernelChoice> choose_norm_kernel(const Plan& plan, size_t rows, Algorithm forced,
                                                   const PeerLayout& layout,
                                                   const Thresholds& limits) {
  const KernelQuery query{plan, forced, layout, limits};
  if (layout.has_ll_norm && suits_ll_one_shot(query) && plan.bytes <= rows * kMaxLlRowBytes) {
    const auto of_row = std::bit_floor(std::min<size_t>(layout.blocks / rows, kMaxClusterBlocks));
    const auto blocks = static_cast<unsigned>(of_row * rows);
    if (of_row > 1 && plan.bytes <= blocks * kThreads * sizeof(uint64_t))
      return NormKernelChoice{NormKernel::ll, Algorithm::one_shot, blocks, "ll_norm", 0};
  }
  const size_t rows_of_block = divide_up(rows, layout.blocks);
  const auto blocks = static_cast<unsigned>(divide_up(rows, rows_of_block));
  if (rows_of_block > limits.fused_norm_rows ||
      blocks * limits.fused_norm_rows < query.blocks_for_bytes())
    return std::nullopt;
  const Algorithm algorithm =
      suits_simple_two_shot(query) ? Algorithm::two_shot : Algorithm::one_shot;
  const size_t padded_bytes = rows_of_block * round_up(plan.bytes / rows, CollShape::kAlignment);
  if (algorithm == Algorithm::one_shot && padded_bytes <= layout.simple_slot_bytes)
    return NormKernelChoice{NormKernel::one_step, algorithm, blocks, "norm_in_one_step",
                            padded_bytes};
  return NormKernelChoice{NormKernel::simple, algorithm, blocks, "simple_norm",
                          step_bytes_for(query, algorithm, blocks)};
}

KernelChoice choose_compressed_kernel(const Plan& plan, const PeerLayout& layout,
                                      const Thresholds& limits) {
  const size_t part_bytes = plan.is_allreduce() ? divide_up(plan.bytes, plan.ranks) : plan.bytes;
  const unsigned blocks = blocks_for(part_bytes, kMinBlockBytes, layout.blocks);
  // In elements. A step is best a whole number of the block's loads, of 16 codes for each thread.
  const size_t at_once = kThreads * size_t{16};
  const size_t even =
      round_up(part_bytes / plan.unit / (blocks * limits.pinned_steps) + 1, at_once);
  size_t most = layout.simple_slot_bytes / encoded_block_bytes(plan.compression) * kBlockElements;
  if (most > at_once) most -= most % at_once;
  return {PeerKernel::simple, Algorithm::two_shot, blocks, "compressed",
          std::min(even, most) * plan.unit};
}

std::optional<KernelChoice> choose_batch_kernel(const Plan& plan,
                                                std::span<const BufferRef> buffers,
                                                Algorithm forced, const PeerLayout& layout,
                                                const Thresholds& limits) {
  Plan all = plan;
  all.bytes = 0;
  size_t count = 0;
  size_t spread = 0;
  for (const BufferRef& buffer : buffers) {
    count += buffer.bytes > 0 ? 1 : 0;
    all.bytes += buffer.bytes;
    spread += round_up(buffer.bytes, kMinBlockBytes);
  }
  const bool are_many = count > limits.batch_buffers_per_block * layout.blocks;
  if (count < 2 || (are_many && all.bytes < count * limits.batch_buffer_bytes)) return std::nullopt;
  const KernelQuery query{all, forced, layout, limits};
  const Algorithm algorithm =
      suits_simple_two_shot(query) ? Algorithm::two_shot : Algorithm::one_shot;
  const unsigned blocks = blocks_for(spread, kMinBlockBytes, layout.blocks);
  return KernelChoice{PeerKernel::simple, algorithm, blocks, "simple_batch",
                      step_bytes_for(query, algorithm, blocks)};
}

}  // namespace tutti::cuda
