// The order in which a hierarchical call runs its stages.

#include "collective/routes/hierarchy.h"

#include <gtest/gtest.h>

namespace tutti::test {
namespace {

// Writes a letter for each stage: r and g for the intra-node reduce-scatter and allgather, N for an
// inter-node stage, and ( and ) for the start and the end of one in the background.
class StageRecorder final : public Hierarchy::Stages {
 public:
  std::string order;
  size_t throws_at = SIZE_MAX;

 private:
  void intra_node(const Call& /*call*/, const Plan& plan) override {
    if (order.size() >= throws_at) throw std::runtime_error("a stage has failed");
    order += plan.reduces() ? 'r' : 'g';
  }
  void inter_node(const Call& /*call*/, const Plan& /*plan*/) override { order += 'N'; }
  void copy(std::byte* /*to*/, const std::byte* /*from*/, size_t /*bytes*/) override {}
  std::byte* scratch(size_t bytes, int slot) override {
    EXPECT_LE(bytes, scratch_[slot].size());
    return scratch_[slot].data();
  }
  uint64_t start_inter_node(const Call& /*call*/, const Plan& /*plan*/) override {
    order += '(';
    return ++started_;
  }
  void await_inter_node(uint64_t id) override {
    EXPECT_EQ(id, ++awaited_);
    order += ')';
  }
  void abandon() override { order += " abandoned"; }

  std::array<std::vector<std::byte>, 2> scratch_{std::vector<std::byte>(4 * kMiB),
                                                 std::vector<std::byte>(4 * kMiB)};
  uint64_t started_ = 0;
  uint64_t awaited_ = 0;
};

// On two hosts of two ranks. A rank sends at most 1 MiB in a pass.
std::string order_of(Collective collective, size_t bytes, size_t min_overlapped_shard,
                     size_t throws_at = SIZE_MAX) {
  const Hosts hosts(std::vector{0, 0, 2, 2});
  StageRecorder stages;
  stages.throws_at = throws_at;
  Plan plan{shape_of(collective)};
  plan.ranks = 4;
  plan.bytes = bytes;
  std::vector<std::byte> data(4 * bytes);
  plan.in = plan.out = data.data();
  try {
    Hierarchy(hosts, 1, stages, {kMiB, 4 * kMiB, min_overlapped_shard}).run({}, plan);
  } catch (const std::runtime_error&) {
    stages.order += ", thrown";
  }
  return stages.order;
}

TEST(Hierarchy, TheHostWorksWhileAPassIsBetweenHosts) {
  EXPECT_EQ(order_of(Collective::allreduce, 7 * kMiB, kMiB), "r(r()gr()gr()g)g");
  EXPECT_EQ(order_of(Collective::allgather, 3 * kMiB / 2, kMiB), "(()g()g)g");
  EXPECT_EQ(order_of(Collective::reduce_scatter, 3 * kMiB / 2, kMiB), "r(r()r())");
}

TEST(Hierarchy, AShortCallIsCutFinerDownToTheLimit) {
  EXPECT_EQ(order_of(Collective::allreduce, 2 * kMiB, kMiB / 2), "r(r()g)g");
  EXPECT_EQ(order_of(Collective::allreduce, 2 * kMiB, kMiB), "rNg");
}

TEST(Hierarchy, StagesThatCannotOverlapRunInTurn) {
  EXPECT_EQ(order_of(Collective::allreduce, 5 * kMiB, 0), "rNgrNgrNg");
  EXPECT_EQ(order_of(Collective::allgather, 3 * kMiB / 2, 0), "NgNg");
}

TEST(Hierarchy, AFailedStageEndsThoseInTheBackground) {
  EXPECT_EQ(order_of(Collective::allreduce, 7 * kMiB, kMiB, 2), "r( abandoned, thrown");
}

}  // namespace
}  // namespace tutti::test
