// What tutti-status concludes from answers that real jobs give only by chance.

#include "tools/status/overview.h"

#include <gtest/gtest.h>

namespace tutti::test {
namespace {

// All ranks have answered, and have made five calls in group 1.
status::Answers answers_of(int size) {
  status::Answers answers{.labels = std::vector<std::string>(size)};
  answers.answered = answers.groups[1].members = Membership::whole_job(size)->set();
  for (int rank = 0; rank < size; ++rank) answers.ranks[rank].groups[1] = {{1, 5, 5}};
  return answers;
}

TEST(Overview, AChainGoesOnThroughShortWaits) {
  status::Answers answers = answers_of(4);
  answers.ranks[0].waits = {{{1, 0, "recv"}, {3}, 9s}};
  answers.ranks[3].waits = {{{1, 0, "recv"}, {2}, 50ms}};
  EXPECT_EQ(make_overview(answers).culprits, RankSet{2});
  answers.ranks[0].waits[0].waited = 50ms;
  EXPECT_TRUE(make_overview(answers).culprits.empty());
}

TEST(Overview, RanksInOneCallAreNoCycle) {
  status::Answers answers = answers_of(3);
  for (int rank = 0; rank < 3; ++rank)
    answers.ranks[rank].waits = {{{1, 5, "allreduce", true}, {(rank + 1) % 3}, 9s}};
  const status::Overview overview = make_overview(answers);
  EXPECT_EQ(overview.stuck_in_call, (RankSet{0, 1, 2}));
  EXPECT_TRUE(overview.cycle.empty() && overview.culprits.empty());
}

// Ranks 0 and 1 never wait, in a group of their own. Rank 4 holds up the others.
TEST(Overview, TheStragglerIsInAGroupThatWaits) {
  status::Answers before = answers_of(6);
  for (int rank = 0; rank < 6; ++rank) before.ranks[rank].groups[rank < 2 ? 2 : 3] = {};
  status::Answers after = before;
  after.time += 1s;
  for (int rank = 0; rank < 6; ++rank) {
    status::Answers::Counters& counters = after.ranks[rank].groups[rank < 2 ? 2 : 3];
    counters.counters.calls = 10;
    counters.waited_ms = std::array{0, 0, 800, 790, 30, 810}[rank];
  }
  EXPECT_EQ(find_rates(before, after).straggler.value_or(status::Rates::Straggler{}).rank, 4);
  after.ranks[4].groups[3].waited_ms = 700;
  EXPECT_FALSE(find_rates(before, after).straggler);
}

}  // namespace
}  // namespace tutti::test
