// Disturbances for which no rank is to blame, and blame in large jobs.

#include <unistd.h>

#include <csignal>

#include "core/clock.h"
#include "core/types.h"
#include "tests/support/network.h"
#include "tests/support/scenario.h"

namespace tutti::test {
namespace {

using Suspension = LayoutTest;

// Rank 2 is behind when the job is stopped, and for some time after.
TEST_P(Suspension, OfTheWholeJobCountsForNothing) {
  const TestLayout layout = as_processes(GetParam());
  run_ranks(layout, 3, [&](Communicator& comm) {
    const auto arena = Arena::make(layout, comm, kMiB);
    check(comm, *arena, {.count = 5, .exact_values = true});
    const pid_t own = getpid();
    std::array<pid_t, 3> pids{};
    comm.allgather(own, pids);
    if (comm.rank() == 2 && fork() == 0) {
      std::this_thread::sleep_for(200ms);
      for (const pid_t pid : pids) kill(pid, SIGSTOP);
      std::this_thread::sleep_for(3s);
      for (const pid_t pid : pids) kill(pid, SIGCONT);
      _exit(0);
    }
    for (int i = 0; i < 50 && comm.rank() == 2; ++i) std::this_thread::sleep_for(10ms);
    check(comm, *arena, {.count = 5000, .exact_values = true, .timeout = 2s});
  });
}

INSTANTIATE_TEST_SUITE_P(Host, Suspension, testing::Values(layout("memory"), layout("network_tcp")),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Gpu, Suspension,
                         testing::Values(layout("peer_processes"), layout("shared_gpu")),
                         testing::PrintToStringParamName());

TEST(Blame, OneLateRankOfAHundredAndTwentyEightIsNamedAlone) {
  run_ranks(layout("memory_processes"), 128, [](Communicator& comm) {
    const Error error = expect_error(ErrorCode::timeout, {}, [&] {
      for (; comm.rank() == 42; std::this_thread::sleep_for(50ms)) comm.check();
      comm.barrier({.timeout = 3s});
    });
    EXPECT_EQ(error.ranks(), std::vector{42});
    EXPECT_EQ(comm.shrink().size(), 128);
  });
}

// The short timeout is on the receive from any source, or on a call that waits for that receiver.
TEST(Blame, AReceiveFromAnySourceLeadsToTheStoppedRank) {
  for (const int impatient : {0, 1}) {
    run_ranks(layout("memory_processes"), 3, [&](Communicator& comm) {
      const pid_t own = getpid();
      std::array<pid_t, 3> pids{};
      comm.allgather(own, pids);
      if (comm.rank() == 2) return void(raise(SIGSTOP));
      const Options options{.timeout = comm.rank() == impatient ? 1s : 60s};
      int value = 0;
      const Error error = expect_error(ErrorCode::timeout, {"stopped"}, [&] {
        comm.recv(value, comm.rank() == 0 ? any_source : 0, options);
      });
      EXPECT_EQ(error.ranks(), std::vector{2});
      comm.shrink().barrier();
      kill(pids[2], SIGCONT);
    });
  }
}

// The others' broadcast needs nothing of rank 1, and so succeeds.
TEST(Blame, ARefusedCallIsFoundBehindAWaitForAMessage) {
  run_ranks(layout("memory_processes"), 3, [](Communicator& comm) {
    int value = 7;
    const Error error = expect_error(ErrorCode::mismatch, {"disagree"}, [&] {
      if (comm.rank() == 1)
        EXPECT_THROW(comm.broadcast(value, -1), Error);
      else
        comm.broadcast(value, 0);
      comm.recv(value, (comm.rank() + 1) % 3, {.timeout = 20s});
    });
    EXPECT_EQ(error.ranks(), std::vector{1});
  });
}

TEST(Blame, AResetOfTheMonitorsLinksIsNoDeath) {
  for (const char* name : {"memory_processes", "namespaces"}) {
    SKIP_WITHOUT(layout(name));
    run_ranks(layout(name), 3, [](Communicator& comm) {
      for (int i = 0; i < 5 && comm.rank() == 2; ++i) {
        std::this_thread::sleep_for(100ms);
        reset_connections();
      }
      comm.check();
      // The data's connections are gone too, where there are any.
      comm = comm.shrink();
      EXPECT_EQ(comm.size(), 3);
      expect_working(std::move(comm));
    });
  }
}

TEST(Blame, ACableThatIsOutAtFirstUseOnlyDelays) {
  SKIP_WITHOUT(layout("namespaces"));
  run_ranks(layout("namespaces"), 3, [](Communicator& comm) {
    comm.barrier();
    const std::jthread cable([&] {
      if (comm.rank() == 0) shell("sleep 0.2; ip link set eth0 down; sleep 2; ip link set eth0 up");
    });
    std::this_thread::sleep_for(700ms);
    const int rank = comm.rank();
    int got = -1;
    comm.exchange({{rank, (rank + 1) % 3}}, {{got, (rank + 2) % 3}});
    EXPECT_EQ(got, (rank + 2) % 3);
    expect_working(comm.subgroup({2, 1, 0}));
  });
}

}  // namespace
}  // namespace tutti::test
