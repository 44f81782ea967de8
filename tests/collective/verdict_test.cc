#include "collective/health/verdict.h"

#include <gtest/gtest.h>

namespace tutti::test {
namespace {

// Three ranks in call `latest`. Rank 1 alone made a barrier of call `odd`.
std::vector<Witness> ranks_in(uint64_t latest, uint64_t odd) {
  std::vector<Witness> ranks(3);
  for (int rank = 0; rank < 3; ++rank) {
    Call call{rank == 1 ? Collective::barrier : Collective::allreduce};
    call.sequence = odd;
    call.stamp = call.stamp_after(0);
    ranks[rank].report = {.latest = latest, .calls = {call}, .errands = {}};
  }
  return ranks;
}

// The number comes off the wire, so it may be any.
TEST(Verdict, LooksAtTheLastCallsAloneWhateverTheirNumber) {
  for (const uint64_t latest : {uint64_t{1}, Report::kCalls, Report::kCalls + 1, UINT64_MAX}) {
    for (uint64_t back = 0; back <= std::min(latest, Report::kCalls); ++back) {
      const uint64_t odd = latest - back;
      const auto error = find_disagreement(ranks_in(latest, odd), latest);
      ASSERT_EQ(error.has_value(), odd > 0 && back < Report::kCalls) << odd << " of " << latest;
      if (!error) continue;
      EXPECT_EQ(error->ranks(), std::vector{1});
      EXPECT_PRED_FORMAT2(testing::IsSubstring, fmt::format("on call {}:", odd), error->what());
    }
  }
}

TEST(Verdict, BlamesAStreamOnlyInADeviceCall) {
  for (const bool on_device : {false, true}) {
    std::vector<Witness> ranks = ranks_in(4, 4);
    ranks[0].report.value().calls[0].on_device = on_device;
    const Error error = explain_delay(ranks, 0, {4, 0, 2});
    EXPECT_EQ(error.ranks(), std::vector{2});
    EXPECT_PRED_FORMAT2(testing::IsSubstring, on_device ? "its stream" : "slow in it",
                        error.what());
  }
}

}  // namespace
}  // namespace tutti::test
