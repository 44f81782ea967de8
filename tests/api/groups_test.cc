#include <thread>

#include "core/types.h"
#include "tests/support/checks.h"

namespace tutti::test {
namespace {

using Groups = LayoutTest;

std::vector<int> members(Communicator& group, int world_rank) {
  const std::array own{world_rank};
  std::vector<int> all(group.size());
  group.allgather(own, all);
  return all;
}

TEST_P(Groups, SplitAndSubgroupOrderTheirRanksAndWork) {
  run_ranks(GetParam(), 5, [&](Communicator& world) {
    const int rank = world.rank();
    const auto arena = Arena::make(GetParam(), world, kMiB);
    const auto exercise = [&](Communicator& group) {
      check(group, *arena, {.count = 1001, .exact_values = true, .seed = 3});
    };
    Communicator half = world.split(rank % 2 - 7, -rank);
    EXPECT_EQ(members(half, rank), (rank % 2 == 0 ? std::vector{4, 2, 0} : std::vector{3, 1}));
    Communicator nested = half.split(half.rank() == 0 ? 1 : 0);
    EXPECT_EQ(nested.size(), rank % 2 == 0 && rank != 4 ? 2 : 1);
    exercise(half);
    world.barrier();
    exercise(nested);
    world.barrier();

    // Ranks 0 and 2 make no call. The same list twice gives two groups.
    std::vector<Communicator> made;
    for (int again = 0; again < 2 && rank != 0 && rank != 2; ++again) {
      Communicator& some = made.emplace_back(world.subgroup({4, 1, 3}));
      EXPECT_EQ(members(some, rank), (std::vector{4, 1, 3}));
      exercise(some);
    }
    world.barrier();
  });
}

IN_EVERY_LAYOUT(Groups);

TEST(Host, AFailedGroupLeavesTheOthersWorking) {
  run_ranks(layout("memory_processes"), 4, [](Communicator& parent) {
    Communicator pair = parent.split(parent.rank() / 2);
    if (parent.rank() == 0) pair.abort();
    if (parent.rank() < 2)
      expect_error(ErrorCode::aborted, {}, [&] { pair.barrier(); });
    else
      EXPECT_EQ(members(pair, parent.rank()), (std::vector{2, 3}));

    Communicator child = parent.split(0);
    const int rank = std::exchange(parent, std::move(pair)).rank();
    EXPECT_EQ(members(child, rank), (std::vector{0, 1, 2, 3}));
  });
}

TEST(Host, AHundredGroupsTakeNoThreadAndNoDescriptor) {
  run_ranks(layout("memory_processes"), 3, [](Communicator& world) {
    std::this_thread::sleep_for(200ms);  // Until the monitors have connected.
    const auto threads = count_entries("/proc/self/task");
    const auto descriptors = count_entries("/proc/self/fd");
    std::vector<Communicator> groups;
    while (groups.size() < 100)
      EXPECT_EQ(members(groups.emplace_back(world.split(0)), world.rank()), (std::vector{0, 1, 2}));
    EXPECT_EQ(count_entries("/proc/self/task"), threads);
    EXPECT_LE(count_entries("/proc/self/fd"), descriptors);
  });
}

}  // namespace
}  // namespace tutti::test
