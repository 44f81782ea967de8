#include "collective/routes/memory_protocol.h"

#include <gtest/gtest.h>

namespace tutti::test {
namespace {

MemoryProtocol chosen(Collective collective, int ranks, size_t bytes,
                      Algorithm forced = Algorithm::automatic) {
  Plan plan{shape_of(collective)};
  plan.ranks = ranks;
  plan.bytes = bytes;
  return choose_memory_protocol(plan, forced, Thresholds());
}

// A pair's cells are safe only where both ranks of every pair wait for each other.
TEST(MemoryProtocols, NoCallWithARootIsPairwise) {
  for (const Collective collective :
       {Collective::broadcast, Collective::reduce, Collective::gather, Collective::scatter}) {
    for (const int ranks : {2, 3})
      EXPECT_EQ(chosen(collective, ranks, 8 * kKiB), MemoryProtocol::one_shot);
  }
}

TEST(MemoryProtocols, CallsArePairwiseWhereEachByteHasOneReader) {
  for (const Collective collective : {Collective::alltoall, Collective::reduce_scatter}) {
    EXPECT_EQ(chosen(collective, 5, 100), MemoryProtocol::one_shot);
    EXPECT_EQ(chosen(collective, 5, kMiB), MemoryProtocol::pairwise);
  }
  EXPECT_EQ(chosen(Collective::allgather, 2, kMiB), MemoryProtocol::pairwise);
  EXPECT_EQ(chosen(Collective::allgather, 3, kMiB), MemoryProtocol::one_shot);
  EXPECT_EQ(chosen(Collective::allreduce, 2, 8 * kKiB), MemoryProtocol::pairwise);
  EXPECT_EQ(chosen(Collective::allreduce, 3, 8 * kKiB), MemoryProtocol::two_shot);
  EXPECT_EQ(chosen(Collective::allreduce, 2, kMiB), MemoryProtocol::two_shot);
}

TEST(MemoryProtocols, AForcedAlgorithmHoldsForTwoRanks) {
  EXPECT_EQ(chosen(Collective::allreduce, 2, 8 * kKiB, Algorithm::two_shot),
            MemoryProtocol::two_shot);
  EXPECT_EQ(chosen(Collective::allreduce, 2, kMiB, Algorithm::one_shot), MemoryProtocol::pairwise);
}

}  // namespace
}  // namespace tutti::test
