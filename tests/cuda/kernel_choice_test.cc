// The peer route's choice of kernel, as docs/algorithms.md states it. Needs no GPU.

#include "cuda/setup/kernel_choice.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

namespace tutti::cuda {
namespace {

constexpr PeerLayout kPeerLayout{.blocks = 32, .simple_slot_bytes = 64 * kKiB};

std::string kernel_for(CollShape shape, bool registered = false,
                       Algorithm forced = Algorithm::automatic) {
  const Region region;
  Plan plan{shape};
  if (registered) plan.whole.in_region = plan.whole.out_region = &region;
  const KernelChoice choice = choose_kernel(plan, forced, kPeerLayout, {});
  if (choice.algorithm == Algorithm::automatic) return choice.name;
  return fmt::format("{} {}", choice.name, name(choice.algorithm));
}

TEST(KernelChoice, AnAllreduceChangesKernelAtEachThreshold) {
  struct Crossover {
    int ranks;
    bool registered;
    size_t bytes;
    const char* up_to;
    const char* above;
  };
  for (const auto& [ranks, registered, bytes, up_to, above] :
       {Crossover{2, false, 512 * kKiB, "ll one-shot", "simple one-shot"},
        {2, false, 2 * kMiB, "simple one-shot", "simple two-shot"},
        {2, true, 1 * kMiB, "simple one-shot", "zero_copy"},
        {3, false, 256 * kKiB, "ll one-shot", "ll two-shot"},
        {3, false, 512 * kKiB, "ll two-shot", "simple one-shot"},
        {3, false, 1 * kMiB, "simple one-shot", "simple two-shot"},
        {3, true, 512 * kKiB, "ll two-shot", "zero_copy"},
        {8, false, 512 * kKiB / 7, "ll one-shot", "ll two-shot"},
        {8, false, 512 * kKiB, "ll two-shot", "simple two-shot"}}) {
    SCOPED_TRACE(fmt::format("{} ranks, {} bytes", ranks, bytes));
    EXPECT_EQ(kernel_for({.ranks = ranks, .bytes = bytes}, registered), up_to);
    EXPECT_EQ(kernel_for({.ranks = ranks, .bytes = bytes + 1}, registered), above);
  }
}

TEST(KernelChoice, OnlyAWholeVectorIsCutIntoShards) {
  EXPECT_EQ(kernel_for({Role::root, Role::all, 1, 3, 0, 64 * kMiB}), "simple two-shot");
  EXPECT_EQ(kernel_for({Role::root, Role::all, 1, 2, 0, 64 * kMiB}), "simple one-shot");
  EXPECT_EQ(kernel_for({Role::all, Role::root, 1, 3, 0, 300 * kKiB}), "simple one-shot");
  for (const Algorithm forced : {Algorithm::automatic, Algorithm::two_shot}) {
    EXPECT_EQ(kernel_for({Role::owner, Role::all, 1, 3, 0, 8}, false, forced), "ll one-shot");
    EXPECT_EQ(kernel_for({Role::all, Role::owner, 1, 3, 0, 64 * kMiB}, false, forced),
              "simple one-shot");
  }
}

TEST(KernelChoice, SmallSumsOfFloatsHaveAKernelOfTheirOwn) {
  const auto kernel = [](size_t bytes, Reduction reduction, int ranks = 2) {
    const Plan plan{{.ranks = ranks, .bytes = bytes}, nullptr, nullptr, reduction};
    return std::string(choose_kernel(plan, Algorithm::automatic, kPeerLayout, {}).name);
  };
  EXPECT_EQ(kernel(128 * kKiB, {DataType::bf16}), "ll_sum");
  EXPECT_EQ(kernel(512 * kKiB, {DataType::bf16}), "ll_sum");
  EXPECT_EQ(kernel(512 * kKiB + 2, {DataType::bf16}), "simple");
  EXPECT_EQ(kernel(8, {DataType::f32, Op::max}), "ll");
  EXPECT_EQ(kernel(8, {DataType::i32}), "ll");
  EXPECT_EQ(kernel(512 * kKiB, {DataType::f16}, 8), "ll_sum");
  EXPECT_EQ(kernel(512 * kKiB, {DataType::f16, Op::min}, 8), "ll");
}

TEST(KernelChoice, InHostMemoryNothingIsZeroCopyAndABroadcastIsStoredOnce) {
  const auto kernel = [](CollShape shape) {
    const Region region;
    Plan plan{shape};
    plan.whole.in_region = plan.whole.out_region = &region;
    const KernelChoice choice =
        choose_kernel(plan, Algorithm::automatic, {8, 64 * kKiB, false, true}, {});
    return fmt::format("{} {}", choice.name, name(choice.algorithm));
  };
  EXPECT_EQ(kernel({.ranks = 4, .bytes = kKiB}), "ll one-shot");
  EXPECT_EQ(kernel({.ranks = 4, .bytes = 64 * kMiB}), "simple two-shot");
  EXPECT_EQ(kernel({.ranks = 2, .bytes = 64 * kMiB}), "simple one-shot");
  EXPECT_EQ(kernel({Role::root, Role::all, 1, 4, 0, 64 * kMiB}), "simple one-shot");
}

TEST(KernelChoice, AForcedAlgorithmHoldsAtEverySizeWithinTheCapOnBlocks) {
  for (const Algorithm forced : {Algorithm::one_shot, Algorithm::two_shot}) {
    for (int ranks = 2; ranks <= 8; ++ranks) {
      for (size_t bytes = 1; bytes < size_t{1} << 40; bytes = bytes * 3 + 1) {
        const KernelChoice choice =
            choose_kernel({{.ranks = ranks, .bytes = bytes}}, forced, kPeerLayout, {});
        ASSERT_EQ(choice.algorithm, forced) << ranks << " ranks, " << bytes << " bytes";
        ASSERT_TRUE(choice.blocks >= 1 && choice.blocks <= kPeerLayout.blocks) << choice.blocks;
      }
    }
  }
}

TEST(KernelChoice, TheFewestRowsOfANormTakeAClusterEach) {
  const auto ll_blocks = [](int ranks, size_t rows, size_t row_bytes) {
    PeerLayout layout = kPeerLayout;
    layout.has_ll_norm = true;
    const std::optional<NormKernelChoice> choice = choose_norm_kernel(
        {{.ranks = ranks, .bytes = rows * row_bytes}}, rows, Algorithm::automatic, layout, {});
    return choice && choice->kernel == NormKernel::ll ? choice->blocks : 0;
  };
  EXPECT_EQ(ll_blocks(2, 1, 16 * kKiB), 8);
  EXPECT_EQ(ll_blocks(2, 1, 16 * kKiB + 2), 0);
  EXPECT_EQ(ll_blocks(2, 5, 16 * kKiB), 20);
  EXPECT_EQ(ll_blocks(2, 9, 8 * kKiB), 18);
  EXPECT_EQ(ll_blocks(2, 9, 8 * kKiB + 2), 0);
  EXPECT_EQ(ll_blocks(2, 17, 2), 0);
  EXPECT_EQ(ll_blocks(8, 5, 16 * kKiB), 0);
}

TEST(KernelChoice, ANormIsOneKernelWhileEachBlockHasFewRows) {
  const auto kernel = [](int ranks, size_t rows, size_t row_bytes) -> std::string {
    const std::optional<NormKernelChoice> choice = choose_norm_kernel(
        {{.ranks = ranks, .bytes = rows * row_bytes}}, rows, Algorithm::automatic, kPeerLayout, {});
    return choice ? fmt::format("{} {}", choice->name, choice->blocks) : "two kernels";
  };
  EXPECT_EQ(kernel(8, 1, 16 * kKiB), "norm_in_one_step 1");
  EXPECT_EQ(kernel(2, 33, 8 * kKiB), "norm_in_one_step 17");
  EXPECT_EQ(kernel(8, 128, 16 * kKiB), "simple_norm 32");
  EXPECT_EQ(kernel(8, 129, 16 * kKiB), "two kernels");
  EXPECT_EQ(kernel(2, 1, 64 * kKiB + 2), "two kernels");
}

}  // namespace
}  // namespace tutti::cuda
