// Failures and recovery in a job with row and column groups.

#include <csignal>

#include "core/clock.h"
#include "tests/support/ranks.h"

namespace tutti::test {
namespace {

using Meshes = LayoutTest;

TestLayout patient(TestLayout layout) {
  layout.processes = true;
  layout.config.timeout = 60s;
  return layout;
}

struct Grid {
  explicit Grid(Communicator& world)
      : row(world.split(world.rank() / 3)), column(world.split(world.rank() % 3)) {}
  Communicator row;
  Communicator column;
};

TEST_P(Meshes, AllGetTheOriginalErrorAndGoOn) {
  for (const bool keeps : {false, true}) {
    for (const bool by_messages : {false, true}) {
      run_ranks(patient(GetParam()), 6,
                [&](Communicator& world) {
                  std::optional<Grid> grid(world);
                  const int rank = world.rank();
                  std::array<int, 2> values{};
                  const Error error = expect_error(ErrorCode::peer_lost, {"lost rank"}, [&] {
                    // No call uses the world communicator, so a wait ends only because a rank of
                    // the same row or column is missing.
                    for (int step = 0;; ++step) {
                      if (rank == 4 && step == 20) die();
                      grid->row.allreduce(values[0]);
                      const int other = 1 - grid->column.rank();
                      by_messages
                          ? grid->column.exchange({{values[0], other}}, {{values[1], other}})
                          : grid->column.allreduce(values[0]);
                    }
                  });
                  EXPECT_EQ(error.job_ranks(), std::vector{4}) << error.what();
                  if (!keeps) grid.reset();
                  world = world.shrink();
                  EXPECT_EQ(world.parent_ranks(), (std::vector{0, 1, 2, 3, 5}));
                  expect_working(std::move(world));
                },
                {}, {4});
    }
  }
}

// Rank 0 waits in its column for rank 3, which waits in its row for rank 5.
TEST_P(Meshes, ALateRankIsNamedFromOutsideItsGroups) {
  run_ranks(patient(GetParam()), 6, [](Communicator& world) {
    Grid grid(world);
    const int rank = world.rank();
    const Error error = expect_error(ErrorCode::timeout, {"rank 5 of the job"}, [&] {
      for (; world.rank() == 5; std::this_thread::sleep_for(10ms)) world.check();
      grid.row.barrier();
      grid.column.barrier({.timeout = rank == 0 ? 1s : 0s});
    });
    EXPECT_EQ(error.job_ranks(), std::vector{5});
    EXPECT_EQ(error.ranks().empty(), rank == 0 || rank == 1) << error.what();
    expect_working(world.shrink());
  });
}

TEST_P(Meshes, AnIdleGroupStaysUsableAndAWaitingSubgroupCallEnds) {
  run_ranks(patient(GetParam()), 6,
            [](Communicator& world) {
              Grid grid(world);
              const int rank = world.rank();
              int value = 0;
              const Work open = rank == 1 ? grid.row.recv(value, 0, {.async = true}) : Work();
              if (rank == 4) die();
              EXPECT_EQ(expect_error(ErrorCode::peer_lost, {},
                                     [&] {
                                       if (rank >= 3) grid.row.barrier();
                                       world.subgroup({0, 1, 2, 3});
                                     })
                            .job_ranks(),
                        std::vector{4});
              if (rank == 1) std::this_thread::sleep_for(1s);
              Communicator survivors = world.shrink();
              if (rank == 0) grid.row.send(value = 7, 1);
              open.wait();
              EXPECT_EQ(value, rank < 2 ? 7 : 0);
              if (rank < 3) expect_working(std::move(grid.row));
              if (rank % 3 != 1) expect_working(std::move(grid.column));
            },
            {}, {4});
}

INSTANTIATE_TEST_SUITE_P(Host, Meshes, testing::Values(layout("memory"), layout("namespaces")),
                         testing::PrintToStringParamName());

TEST(Host, AnErrorInASubgroupHasBothNumbers) {
  run_ranks(layout("memory_processes"), 5, [](Communicator& world) {
    Communicator group = world.split(world.rank() < 2 ? 0 : 1, -world.rank());
    if (world.rank() < 2) return;
    std::vector<int> values(world.rank() == 4 ? 2 : 3);
    const Error error = expect_error(ErrorCode::mismatch, {"rank 0 (", "in the job   rank 4"},
                                     [&] { group.allreduce(values); });
    EXPECT_EQ(error.ranks(), std::vector{0});
    EXPECT_EQ(error.job_ranks(), std::vector{4});
    group = group.shrink();
    EXPECT_EQ(expect_error(ErrorCode::invalid_argument, {"in the job   rank 3"},
                           [&] { group.allocate(group.rank() == 1 ? size_t{1} << 60 : 1); })
                  .job_ranks(),
              std::vector{3});
  });
}

TEST(Host, ARankThatClosesInsteadOfMakingASubgroupIsNotCalledDead) {
  run_ranks(layout("memory"), 3, [](Communicator& world) {
    if (world.rank() == 2) return;
    const Error error =
        expect_error(ErrorCode::peer_lost, {"rank 2", "closed the communicator"}, [&] {
          world.subgroup({0, 1, 2});
        });
    EXPECT_PRED_FORMAT2(testing::IsNotSubstring, "process ended", error.what());
  });
}

TEST(Host, AReduceFunctionCannotCallItsCommunicator) {
  for (const bool async : {false, true}) {
    run_ranks(layout("memory_processes"), 2, [&](Communicator& comm) {
      std::array values{1, 2};
      const auto reduce = [&](void* total, const void* next, size_t count) {
        expect_error(ErrorCode::invalid_argument, {"reduce function"}, [&] { comm.barrier(); });
        expect_error(ErrorCode::invalid_argument, {"reduce function"}, [&] { comm.shrink(); });
        for (size_t i = 0; i < count; ++i)
          static_cast<int*>(total)[i] += static_cast<const int*>(next)[i];
      };
      comm.allreduce(values, {.async = async, .function = reduce}).wait();
      EXPECT_EQ(values, (std::array{2, 4}));
      // Uncaught, the error fails the communicator, and is then reported as `system`.
      expect_error(ErrorCode::system, {"reduce function"}, [&] {
        comm.allreduce(values, {.async = async, .function = [&](auto...) { comm.barrier(); }})
            .wait();
      });
    });
  }
}

}  // namespace
}  // namespace tutti::test
