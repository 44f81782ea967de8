// Ranks that leave, with or without their work done, and who is then blamed.

#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "core/types.h"
#include "tests/support/checks.h"

namespace tutti::test {
namespace {

using PeerLoss = LayoutTest;

void exit_without_closing() { _exit(testing::Test::HasFailure() ? 1 : 0); }

TEST_P(PeerLoss, ARankThatFinishesEarlyCostsTheOthersNothing) {
  const TestLayout layout = as_processes(GetParam());
  for (const bool closes : {true, false}) {
    run_ranks(layout, 3, [&](Communicator& comm) {
      expect_working(comm.split(0));
      std::vector value{comm.rank() + 5};
      comm.broadcast(value, 0);
      // The other two go on between themselves, and wait for each other.
      if (comm.rank() == 0 && !closes) exit_without_closing();
      if (comm.rank() == 0) return;
      EXPECT_EQ(value[0], 5);
      if (comm.rank() == 2) std::this_thread::sleep_for(800ms);
      value[0] = comm.rank();
      comm.rank() == 2 ? comm.send(value, 1) : comm.recv(value, any_source);
      EXPECT_EQ(value[0], 2);
      comm.check();
    });
  }
}

TEST_P(PeerLoss, ASlowRankGetsWhatAFinishedOneSent) {
  run_ranks(as_processes(GetParam()), 3, [](Communicator& comm) {
    std::vector value{comm.rank() + 5};
    comm.broadcast(value, 0);
    if (comm.rank() == 2) std::this_thread::sleep_for(700ms);
    value[0] += comm.rank();
    comm.broadcast(value, 0);
    EXPECT_EQ(value[0], 5);
    exit_without_closing();
  });
}

TEST_P(PeerLoss, ADeathIsNamedWhileTheCallWaitsForALateRank) {
  run_ranks(as_processes(GetParam()), 4,
            [](Communicator& comm) {
              if (comm.rank() == 3) die();
              const Error error = expect_error(ErrorCode::peer_lost,
                                               {"lost rank 3", "was in call 2 (barrier)"}, [&] {
                                                 for (; comm.rank() == 0; comm.check())
                                                   std::this_thread::sleep_for(10ms);
                                                 comm.barrier();
                                               });
              EXPECT_EQ(error.ranks(), std::vector{3});
            },
            {}, {3});
}

TEST_P(PeerLoss, ARankHeldUpByTheLateOneIsNotNamed) {
  run_ranks(GetParam(), 3, [](Communicator& comm) {
    std::vector<int> value(1);
    const Error error = expect_error(ErrorCode::timeout, {"rank 0"}, [&] {
      for (; comm.rank() == 0; comm.check()) std::this_thread::sleep_for(10ms);
      if (comm.rank() == 1) comm.recv(value, 0);
      comm.barrier({.timeout = 1s});
    });
    EXPECT_EQ(error.ranks(), std::vector{0}) << error.what();
  });
}

TEST_P(PeerLoss, ARankThatGaveUpIsNotBlamedInAnotherGroup) {
  run_ranks(as_processes(GetParam()), 3,
            [](Communicator& world) {
              Communicator other = world.split(0);
              world.barrier();
              if (world.rank() == 2) die();
              std::vector<int> value(1);
              const Error error = expect_error(ErrorCode::peer_lost, {"lost rank 2"}, [&] {
                world.rank() == 1 ? world.recv(value, 2) : other.recv(value, 1);
              });
              EXPECT_EQ(error.ranks(), std::vector{2});
              exit_without_closing();
            },
            {}, {2});
}

TEST_P(PeerLoss, ClosingEndsReceivesThatNobodyWillMatch) {
  for (const bool from_any : {false, true}) {
    run_ranks(GetParam(), 3, [&](Communicator& world) {
      std::vector<int> value(1);
      Work work;
      {
        Communicator comm = world.split(0);
        work = comm.recv(value, from_any ? any_source : (comm.rank() + 1) % 3,
                         {.async = true, .tag = 7});
      }
      expect_error(ErrorCode::mismatch, {"nobody will match", "recv i32 x 1 from", "tag 7"},
                   [&] { work.wait(); });
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Host, PeerLoss,
                         testing::Values(layout("memory"), layout("network_tcp"),
                                         layout("namespaces")),
                         testing::PrintToStringParamName());

TEST(Host, ADeathInASplitIsNamedInTheParentsNumbers) {
  run_ranks(layout("memory_processes"), 4,
            [](Communicator& comm) {
              if (comm.rank() == 3) die();
              EXPECT_EQ(expect_error(ErrorCode::peer_lost, {"rank 3"},
                                     [&] {
                                       comm.rank() == 0 ? comm.split(0) : comm.subgroup({3, 2, 1});
                                     })
                            .ranks(),
                        std::vector{3});
            },
            {}, {3});
}

TEST(Host, TheThreadThatAnAbortWakesMayDestroyTheCommunicator) {
  const auto body = [](Communicator& world) {
    for (int round = 0; round < scaled_down(200); ++round) {
      auto comm = std::make_unique<Communicator>(world.split(0));
      world.barrier();
      const std::jthread watchdog([&world, aborted = comm.get()] {
        if (world.rank() != 0) return;
        give_way_to_other_threads();
        std::this_thread::sleep_for(1ms);
        aborted->abort();
      });
      int never_sent = 0;
      expect_error(ErrorCode::aborted, {}, [&] { comm->recv(never_sent, any_source); });
      comm.reset();
    }
  };
  run_ranks(layout("memory_processes"), 2, body, [](int) { overwrite_freed_memory(); });
}

TEST(Host, TwoBlockedCommunicatorsAreAbortedInEitherOrder) {
  run_ranks(layout("memory_processes"), 3, [](Communicator& world) {
    for (const int first : {0, 1}) {
      std::array groups{world.split(0), world.split(0)};
      world.barrier();
      if (world.rank() == 0) {
        in_threads(3, [&](int thread) {
          if (thread < 2)
            return void(expect_error(ErrorCode::aborted, {}, [&] { groups[thread].barrier(); }));
          std::this_thread::sleep_for(50ms);
          groups[first].abort();
          groups[1 - first].abort();
        });
      }
      world.barrier();
    }
  });
}

TEST(Host, OverlappingGroupsCloseInAnyOrder) {
  run_ranks(layout("network_tcp"), 4, [](Communicator& world) {
    std::vector<std::optional<Communicator>> groups(3);
    for (int i = 0; i < 3; ++i) groups[i] = world.split((world.rank() + i) / 2 % 2);
    for (auto& group : groups) group->barrier({.async = true});
    for (int i = 0; i < 3; ++i) groups[(world.rank() + i) % 3].reset();
    expect_working(std::move(world));
  });
}

TEST(Host, AForkedChildNeitherHarmsTheGroupNorHidesItsParentsDeath) {
  for (const char* name : {"memory_processes", "network_tcp"}) {
    run_ranks(as_processes(layout(name)), 3,
              [](Communicator& comm) {
                std::vector<int> values(10);
                const Work work = comm.allreduce(values, {.async = true});
                work.wait();
                EXPECT_TRUE(holds_in_child([&] {
                  expect_error(ErrorCode::unsupported, {"forked child"}, [&] { comm.barrier(); });
                  expect_error(ErrorCode::unsupported, {"forked child"}, [&] { work.wait(); });
                  const Communicator destroyed = std::move(comm);
                  return destroyed.size() == 3 && !testing::Test::HasFailure();
                }));
                expect_working(comm.split(0));

                // The child outlives its parent, until rank 0 has seen the parent die.
                std::array child{comm.rank() == 1 ? fork() : -1};
                if (child[0] == 0) {
                  std::this_thread::sleep_for(30s);
                  _exit(0);
                }
                comm.broadcast(child, 1);
                const Error error = expect_error(ErrorCode::peer_lost, {}, [&] {
                  comm.barrier();  // A broadcast's root does not wait for the others.
                  if (comm.rank() == 1) die();
                  comm.barrier({.timeout = 10s});
                });
                EXPECT_EQ(error.ranks(), std::vector{1});
                if (comm.rank() == 0) {
                  EXPECT_EQ(kill(child[0], SIGKILL), 0);
                }
              },
              {}, {1});
  }
}

}  // namespace
}  // namespace tutti::test
