#include "cuda/setup/kernel_choice.h"

#include <algorithm>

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
  bool fits_ll() const { return plan.ranks <= kMaxLlRanks; }
  unsigned blocks_for_bytes() const {
    return blocks_for(plan.bytes, kMinBlockBytes, layout.blocks);
  }
};

bool suits_ll_one_shot(const KernelQuery& query) {
  return query.fits_ll() && !query.must_shard() &&
         query.one_shot_bytes() <= query.on_link(query.limits.ll_bytes);
}

// Two ranks send the same bytes in one shot as in two.
bool suits_ll_two_shot(const KernelQuery& query) {
  return query.fits_ll() && query.may_shard() && query.plan.is_allreduce() &&
         (query.must_shard() || query.plan.ranks > 2) &&
         query.plan.bytes <= query.on_link(query.limits.ll_two_shot_bytes);
}

// Unless ranks send their own parts, zero-copy reads the other GPUs' memory, which is slow over
// PCIe.
bool suits_zero_copy(const KernelQuery& query) {
  if (query.layout.over_pcie && query.plan.from != Role::owner) return false;
  return query.plan.is_zero_copy() && (query.plan.ranks != 2 || query.must_shard() ||
                                       query.plan.bytes > query.limits.two_rank_zero_copy_bytes);
}

// Shards cost a second step. They save two ranks no bytes, but halve their additions, which pays
// once a call takes several steps anyway.
bool suits_simple_two_shot(const KernelQuery& query) {
  if (query.must_shard()) return true;
  if (!query.may_shard()) return false;
  if (query.plan.ranks > 2)
    return query.one_shot_bytes() > query.on_link(query.limits.simple_one_shot_bytes);
  return query.plan.reduces() &&
         query.plan.bytes > query.blocks_for_bytes() * query.layout.simple_slot_bytes;
}

bool suits_any(const KernelQuery& /*query*/) { return true; }

// An LL thread sends one 8-byte word in a step, and in two shots one for each rank.
unsigned ll_one_shot_blocks(const KernelQuery& query) {
  return blocks_for(query.plan.bytes, kThreads * sizeof(uint64_t), query.layout.blocks);
}
unsigned ll_two_shot_blocks(const KernelQuery& query) {
  return blocks_for(query.plan.bytes, kThreads * sizeof(uint64_t) * query.plan.ranks,
                    query.layout.blocks);
}
unsigned copy_blocks(const KernelQuery& query) { return query.blocks_for_bytes(); }

struct KernelRow {
  PeerKernel kernel;
  const char* name;
  Algorithm algorithm;
  bool (*suits)(const KernelQuery&);
  unsigned (*blocks)(const KernelQuery&);
};

// A call takes the first row that suits it.
constexpr auto kKernelTable = std::to_array<KernelRow>({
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
  return {row.kernel, row.algorithm, row.blocks(query), row.name};
}

}  // namespace tutti::cuda
