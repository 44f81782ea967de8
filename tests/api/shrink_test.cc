// Going on without a rank.

#include <sys/syscall.h>

#include <csignal>
#include <numeric>
#include <thread>

#include "core/types.h"
#include "tests/support/checks.h"
#include "tests/support/network.h"
#include "transport/sockets/socket.h"

namespace tutti::test {
namespace {

using Shrinking = LayoutTest;

void expect_failure(Communicator& comm) { EXPECT_THROW(comm.barrier({.timeout = 1s}), Error); }

void await_end_of(pid_t process) {
  const Descriptor handle(static_cast<int>(syscall(SYS_pidfd_open, process, 0)));
  if (handle) poll_for(handle, POLLIN, 200s);
}

TEST_P(Shrinking, SurvivorsOfRankZeroGoOnWithTheirInputIntact) {
  const TestLayout layout = as_processes(GetParam());
  run_ranks(layout, 4,
            [&](Communicator& comm) {
              constexpr size_t kCount = 300'007;
              auto arena = Arena::make(layout, comm, 8 * kCount);
              std::iota(arena->image_as<int>(), arena->image_as<int>() + kCount, comm.rank());
              arena->upload(4 * kCount);
              const auto sum = [&] {
                comm.allreduce(arena->buffer<int>(0, kCount), arena->buffer<int>(kCount, kCount),
                               arena->on_stream())
                    .wait();
              };
              sum();
              std::jthread killer;
              expect_error(ErrorCode::peer_lost, {"rank 0"}, [&] {
                killer = inject_fault(comm, 0, [] { (void)raise(SIGKILL); });
                while (true) sum();
              });

              comm = comm.shrink();
              EXPECT_EQ(comm.parent_ranks(), (std::vector{1, 2, 3}));
              sum();
              arena->download(8 * kCount);
              for (int i = 0; i < static_cast<int>(kCount); ++i)
                ASSERT_EQ(arena->image_as<int>()[kCount + i], 3 * i + 6);
            },
            {}, {0});
}

IN_EVERY_LAYOUT(Shrinking);

TEST(Shrink, TheRendezvousHostDiesAndANewcomerJoins) {
  const TemporaryDirectory next;
  const std::string url = fmt::format("tcp://127.0.0.1:{}", free_port());
  in_processes(
      5,
      [&](int process) {
        if (process == 4)
          return expect_working(Communicator::connect(3, 4, next.url(), {.timeout = 100s}));
        Communicator comm = Communicator::connect(process, 4, url, {.timeout = 100s});
        if (process == 0) die();
        expect_error(ErrorCode::peer_lost, {"rank 0"}, [&] { comm.barrier(); });
        comm = comm.shrink();
        expect_working(comm.split(0));
        expect_working(Communicator::connect(comm.rank(), 4, next.url(), {.timeout = 100s}));
      },
      {0});
}

TEST(Shrink, AnotherDiesMeanwhile) {
  for (const auto delay : {0us, 300us, 1000us, 3000us, 20'000us}) {
    run_ranks(layout("memory_processes"), 5,
              [&](Communicator& comm) {
                const int rank = comm.rank();
                if (rank == 1) die();
                expect_failure(comm);
                const std::jthread killer([&] {
                  std::this_thread::sleep_for(delay);
                  if (rank == 3) (void)raise(SIGKILL);
                });
                for (comm = comm.shrink(); comm.size() > 3; comm = comm.shrink()) {
                  expect_error(ErrorCode::peer_lost, {}, [&] {
                    while (true) comm.barrier();
                  });
                }
                std::array<int, 3> all{};
                comm.allgather({&rank, 1}, all);
                EXPECT_EQ(all, (std::array{0, 2, 4}));
              },
              {}, {1, 3});
  }
}

// No survivor is a power of two ranks from another, so their monitors start with no direct link.
TEST(Shrink, SurvivorsWhoseNeighboursAllDiedFindEachOther) {
  const std::set<int> dead{1, 2, 4, 5, 7, 8, 10, 11};
  for (const TestLayout& layout : {layout("memory_processes"), layout("namespaces")}) {
    SKIP_WITHOUT(layout);
    run_ranks(
        layout, 12,
        [&](Communicator& comm) {
          if (dead.contains(comm.rank())) die();
          expect_failure(comm);
          for (comm = comm.shrink(); comm.size() > 4; comm = comm.shrink()) expect_failure(comm);
          expect_working(std::move(comm));
        },
        {}, dead);
  }
}

TEST(Shrink, OneSurvivorOfTwoGoesOnAndCanShrinkAgain) {
  run_ranks(layout("memory_processes"), 2,
            [](Communicator& comm) {
              if (comm.rank() == 0) die();
              expect_failure(comm);
              Communicator alone = comm.shrink();
              EXPECT_EQ(alone.parent_ranks(), std::vector{1});
              expect_error(ErrorCode::invalid_argument, {"already"}, [&] { comm.shrink(); });
              expect_working(alone.shrink());
            },
            {}, {0});
}

TEST(Shrink, AllComeBackFromAMismatch) {
  run_ranks(layout("network_tcp"), 3, [](Communicator& comm) {
    std::vector<int> values(comm.rank() == 1 ? 4 : 5);
    expect_error(ErrorCode::mismatch, {}, [&] { comm.allreduce(values); });
    comm = comm.shrink();
    EXPECT_EQ(comm.size(), 3);
    expect_working(std::move(comm));
  });
}

TEST(Shrink, WithNoFailureEarlierCallsFinishAndLaterOnesFail) {
  run_ranks(layout("memory"), 3, [](Communicator& comm) {
    std::vector value{comm.rank() + 5};
    if (comm.rank() == 1) std::this_thread::sleep_for(700ms);
    comm.broadcast(value, 0, {.async = comm.rank() == 0});
    EXPECT_EQ(value[0], 5);
    if (comm.rank() == 1)
      expect_error(ErrorCode::aborted, {"called shrink"}, [&] { comm.barrier(); });
    expect_working(comm.shrink());
  });
}

TEST(Shrink, ALateRankIsLeftOutAndToldSo) {
  run_ranks(layout("memory_processes"), 3, [](Communicator& world) {
    Communicator comm = world.split(0);
    if (comm.rank() != 1) {
      expect_failure(comm);
      EXPECT_EQ(comm.shrink().size(), 2);
    }
    world.barrier();
    if (comm.rank() == 1)
      expect_error(ErrorCode::timeout, {"without rank 1"}, [&] { comm.shrink(); });
  });
}

TEST(Shrink, AMinorityDoesNotGoOnAndTheSlowMajorityDoes) {
  run_ranks(layout("memory_processes"), 5, [](Communicator& world) {
    Communicator comm = world.split(0);
    if (comm.rank() < 2) {
      expect_failure(comm);
      expect_error(ErrorCode::peer_lost, {"no majority"}, [&] { comm.shrink(); });
    }
    world.barrier();
    if (comm.rank() >= 2) {
      EXPECT_EQ(comm.shrink().parent_ranks(), (std::vector{2, 3, 4}));
    }
    world.barrier();
  });
}

// Rank 2 is stopped during the agreement, and resumes when the others have gone on and ended.
TEST(Shrink, ARankThatResumesAfterTheOthersHaveEndedDoesNotGoOn) {
  const std::array delays{0us, 200us, 500us, 1500us};
  in_processes(delays.size(), [&](int job) {
    TestLayout layout = test::layout("memory_processes");
    layout.config.timeout = 3s;
    run_ranks(layout, 3, [&](Communicator& comm) {
      const pid_t own = getpid();
      std::array<pid_t, 3> pids{};
      comm.allgather(own, pids);
      if (comm.rank() == 2) {
        if (fork() == 0) {
          for (const int rank : {0, 1}) await_end_of(pids[rank]);
          _exit(kill(own, SIGCONT));
        }
        const std::jthread stopper([&] {
          std::this_thread::sleep_for(delays[job]);
          kill(own, SIGSTOP);
        });
        expect_error(ErrorCode::timeout, {"without rank 2"}, [&] {
          for (comm = comm.shrink(); comm.size() == 3; comm = comm.shrink()) {
            EXPECT_THROW(while (true) comm.barrier(), Error);
          }
        });
        return;
      }
      for (comm = comm.shrink(); comm.size() == 3; comm = comm.shrink()) {
        EXPECT_THROW(while (true) comm.barrier(), Error);
      }
      expect_working(std::move(comm));
    });
  });
}

TEST(Shrink, OneOfTwoHostsGoesOnWhenTheOthersRanksAreStoppedAndThenKilled) {
  SKIP_WITHOUT(layout("namespaces"));
  run_ranks(layout("namespaces"), 4,
            [](Communicator& comm) {
              const pid_t own = getpid();
              std::array<pid_t, 4> pids{};
              comm.allgather(own, pids);
              comm.barrier();
              if (comm.rank() >= 2) (void)raise(SIGSTOP);
              expect_failure(comm);
              kill(pids[comm.rank() + 2], SIGKILL);
              comm = comm.shrink();
              EXPECT_EQ(comm.parent_ranks(), (std::vector{0, 1}));
            },
            {}, {2, 3});
}

TEST(Shrink, OneOfTwoIsNoMajorityWhileTheOtherIsOnlyStopped) {
  run_ranks(layout("memory_processes"), 2, [](Communicator& comm) {
    std::array pid{getpid()};
    comm.broadcast(pid, 1);
    if (comm.rank() == 1) return void(raise(SIGSTOP));
    expect_failure(comm);
    EXPECT_EQ(expect_error(ErrorCode::peer_lost, {"no majority"}, [&] { comm.shrink(); }).ranks(),
              std::vector{1});
    kill(pid[0], SIGCONT);
  });
}

TEST(Shrink, AbortEndsIt) {
  run_ranks(layout("memory"), 2, [](Communicator& world) {
    Communicator comm = world.split(0);
    world.barrier();
    if (comm.rank() == 0) {
      const std::jthread aborter([&](const std::stop_token& stop) {
        for (; !stop.stop_requested(); std::this_thread::sleep_for(50ms)) comm.abort();
      });
      expect_error(ErrorCode::aborted, {}, [&] { comm.shrink(); });
    }
    world.barrier();
  });
}

// As when a watchdog thread aborts a call, and the caller shrinks as soon as that throws.
TEST(Shrink, TheAbortThatLedToItDoesNotEndIt) {
  run_ranks(layout("memory"), 3, [](Communicator& world) {
    for (int round = 0; round < scaled_down(400); ++round) {
      Communicator comm = world.split(0);
      world.barrier();
      const std::jthread watchdog([&] {
        std::this_thread::sleep_for(1ms);
        if (comm.rank() == round % 3) comm.abort();
      });
      int never_sent = 0;
      expect_error(ErrorCode::aborted, {}, [&] { comm.recv(never_sent, any_source); });
      ASSERT_EQ(comm.shrink().size(), 3);
    }
  });
}

// Ranks 0 to 3 are on hosts 0 and 1, and the rest on hosts 2 and 3, whose cables are pulled.
void partition(int ranks, const std::function<void(Communicator&)>& then) {
  SKIP_WITHOUT(layout("namespaces"));
  TestLayout layout = test::layout("namespaces");
  layout.config.silence = 2s;
  run_ranks(layout, ranks, [&](Communicator& comm) {
    comm.barrier();
    if (comm.rank() >= 4 && comm.rank() % 2 == 0) {
      std::this_thread::sleep_for(200ms);
      // Drop outgoing packets, and change the MAC address so that incoming ones are dropped too.
      shell(
          "tc qdisc add dev eth0 root tbf rate 8bit burst 1 limit 1; ip link set eth0 address "
          "02:00:00:00:00:01");
    }
    std::vector<int> values(1000);
    const Error error = expect_error(ErrorCode::peer_lost, {"has not answered", "2s"}, [&] {
      while (true) comm.allreduce(values);
    });
    for (const int blamed : error.ranks())
      EXPECT_TRUE(comm.rank() < 4 ? blamed >= 4 : blamed / 2 != comm.rank() / 2) << error.what();
    then(comm);
  });
}

TEST(Partition, OnlyTheMajorityGoesOn) {
  partition(6, [](Communicator& comm) {
    if (comm.rank() >= 4)
      return void(expect_error(ErrorCode::peer_lost, {"no majority"}, [&] { comm.shrink(); }));
    comm = comm.shrink();
    EXPECT_EQ(comm.parent_ranks(), (std::vector{0, 1, 2, 3}));
    expect_working(std::move(comm));
  });
}

TEST(Partition, HalfIsNoMajority) {
  partition(8, [](Communicator& comm) {
    expect_error(ErrorCode::peer_lost, {"no majority"}, [&] { comm.shrink(); });
  });
}

TEST(Partition, AStoppedProcessIsNotASilentHost) {
  SKIP_WITHOUT(layout("namespaces"));
  TestLayout layout = test::layout("namespaces");
  layout.config.silence = 1s;
  run_ranks(layout, 3, [](Communicator& comm) {
    const pid_t own = getpid();
    if (comm.rank() == 2 && fork() == 0) {
      kill(own, SIGSTOP);
      std::this_thread::sleep_for(5s);
      _exit(kill(own, SIGCONT));
    }
    std::this_thread::sleep_for(100ms);
    expect_working(std::move(comm));
  });
}

}  // namespace
}  // namespace tutti::test
