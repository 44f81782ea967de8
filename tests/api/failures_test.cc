// Disagreement, death, delay and abort, on every route.

#include <csignal>
#include <thread>

#include "core/types.h"
#include "tests/support/checks.h"

namespace tutti::test {
namespace {

using Failures = LayoutTest;

// Ranks 0 and 2 make the `usual` call, and rank 1 the `odd` one.
struct Disagreement {
  std::vector<std::string> words;
  std::function<void(Communicator&, Arena&)> usual;
  std::function<void(Communicator&, Arena&)> odd;
};

template <class T>
auto allreduce_of(size_t count, Op op = Op::sum) {
  return [=](Communicator& comm, Arena& arena) {
    comm.allreduce(arena.buffer<T>(0, count), arena.on_stream({.op = op}));
  };
}

auto broadcast_from(int root) {
  return [=](Communicator& comm, Arena& arena) {
    comm.broadcast(arena.buffer<float>(0, 9), root, arena.on_stream());
  };
}

// A rank that only sends, or has only queued the call, learns of the mismatch at its next call.
void finish(Communicator& comm, Arena& arena) {
  arena.download(16);
  comm.barrier();
}

TEST_P(Failures, DisagreementNamesTheFieldAndTheMinority) {
  const std::vector<Disagreement> cases{
      {{"(allreduce): count", "ranks 0, 2", "f32 x 3,", "f32 x 6,", "pid",
        "before it   call 2 (allreduce: f32 x 5"},
       allreduce_of<float>(3),
       allreduce_of<float>(6)},
      {{"count", "f32 x 500000", "f32 x 1000000"},
       allreduce_of<float>(1'000'000),
       allreduce_of<float>(500'000)},
      {{"count", "f32 x 0"}, allreduce_of<float>(5), allreduce_of<float>(0)},
      {{"type", "i32", "f32"}, allreduce_of<float>(64), allreduce_of<int>(64)},
      {{"operation", "sum", "max"}, allreduce_of<float>(64), allreduce_of<float>(64, Op::max)},
      {{"root", "root 0", "root 1"}, broadcast_from(0), broadcast_from(1)},
      {{"collective", "allgather", "allreduce"},
       allreduce_of<float>(3),
       [](Communicator& comm, Arena& arena) {
         comm.allgather(arena.buffer<float>(1, 1), arena.buffer<float>(0, 3), arena.on_stream());
       }},
      {{"refused"},
       broadcast_from(0),
       [](Communicator& comm, Arena& arena) {
         EXPECT_THROW(broadcast_from(7)(comm, arena), Error);
       }},
  };
  run_ranks(GetParam(), 3, [&](Communicator& world) {
    const auto arena = Arena::make(GetParam(), world, 4 * kMiB);
    for (const Disagreement& disagreement : cases) {
      Communicator comm = world.split(0);
      check(comm, *arena, {.count = 5, .exact_values = true});
      std::memset(arena->image, 0x3c, arena->size);
      arena->upload(arena->size);
      const Error error = expect_error(ErrorCode::mismatch, disagreement.words, [&] {
        (comm.rank() == 1 ? disagreement.odd : disagreement.usual)(comm, *arena);
        finish(comm, *arena);
      });
      EXPECT_EQ(error.ranks(), std::vector{1});
      expect_error(ErrorCode::mismatch, disagreement.words, [&] { comm.barrier(); });

      arena->download(arena->size);
      const size_t longest = comm.rank() == 1 ? 2'000'000 : 4'000'000;
      EXPECT_EQ(std::count(arena->image + longest, arena->image + arena->size, std::byte{0x3c}),
                arena->size - longest);
      world.barrier();
    }
  });
}

TEST_P(Failures, RegisteredAgainstOrdinaryOrHostAgainstDevice) {
  run_ranks(GetParam(), 3, [&](Communicator& world) {
    const auto ordinary = Arena::make(GetParam(), world, kMiB);
    if (GetParam().device) {
      Communicator comm = world.split(0);
      check(comm, *ordinary, {.count = 5, .exact_values = true});
      std::vector<float> host(64);
      EXPECT_EQ(expect_error(ErrorCode::mismatch, {"memory kind"},
                             [&] {
                               comm.rank() == 1 ? void(comm.allreduce(host))
                                                : allreduce_of<float>(64)(comm, *ordinary);
                               finish(comm, *ordinary);
                             })
                    .ranks(),
                std::vector{1});
      world.barrier();
    }
    const auto registered = Arena::make(GetParam(), world, kMiB, Memory::allocated);
    Arena& arena = world.rank() == 1 ? *ordinary : *registered;
    EXPECT_EQ(expect_error(ErrorCode::mismatch, {"registered memory"},
                           [&] {
                             allreduce_of<float>(100'000)(world, arena);
                             finish(world, arena);
                           })
                  .ranks(),
              std::vector{1});
  });
}

TEST_P(Failures, ACallAfterTheOthersHaveClosed) {
  run_ranks(GetParam(), 3, [&](Communicator& world) {
    const auto arena = Arena::make(GetParam(), world, kMiB);
    Communicator comm = world.split(0);
    check(comm, *arena, {.count = 5, .exact_values = true});
    world.barrier();  // Or else the failure may reach a slow rank's check.
    if (comm.rank() != 1) return;
    expect_error(ErrorCode::mismatch, {"closed after call", "rank 1", "allreduce"}, [&] {
      allreduce_of<float>(64)(comm, *arena);
      finish(comm, *arena);
    });
  });
}

TEST_P(Failures, AKilledRankIsNamedAndStreamsDrain) {
  const TestLayout layout = as_processes(GetParam());
  run_ranks(layout, 3,
            [&](Communicator& comm) {
              const auto arena = Arena::make(layout, comm, 4 * kMiB);
              check(comm, *arena, {.count = 5, .exact_values = true});
              std::jthread killer;
              EXPECT_EQ(expect_error(ErrorCode::peer_lost, {"rank 1"},
                                     [&] {
                                       killer = inject_fault(comm, 1, [] { (void)raise(SIGKILL); });
                                       while (true) allreduce_of<float>(1'000'000)(comm, *arena);
                                     })
                            .ranks(),
                        std::vector{1});
              if (layout.device)
                expect_error(ErrorCode::peer_lost, {"rank 1"}, [&] { arena->download(16); });
            },
            {}, {1});
}

TEST_P(Failures, ALateRankIsWaitedForAndThenNamed) {
  run_ranks(GetParam(), 3, [&](Communicator& comm) {
    const auto arena = Arena::make(GetParam(), comm, kMiB);
    check(comm, *arena, {.count = 5, .exact_values = true});
    if (comm.rank() == 2) std::this_thread::sleep_for(400ms);
    check(comm, *arena, {.count = 5000, .exact_values = true});

    const Error error = expect_error(ErrorCode::timeout,
                                     {"(allreduce) has waited 300ms", "rank 2",
                                      "not yet in this call", "(allreduce: f32 x 5000"},
                                     [&] {
                                       while (comm.rank() == 2) {
                                         std::this_thread::sleep_for(10ms);
                                         comm.check();
                                       }
                                       comm.allreduce(arena->buffer<float>(0, 5000),
                                                      arena->on_stream({.timeout = 300ms}))
                                           .wait();
                                     });
    EXPECT_EQ(error.ranks(), std::vector{2});
  });
}

TEST_P(Failures, AbortEndsTheWaitsOfAllRanks) {
  run_ranks(GetParam(), 3, [&](Communicator& comm) {
    const auto arena = Arena::make(GetParam(), comm, kMiB);
    check(comm, *arena, {.count = 5, .exact_values = true});
    std::jthread aborter;
    EXPECT_EQ(expect_error(ErrorCode::aborted, {"rank 1 aborted"},
                           [&] {
                             aborter = inject_fault(comm, 1, [&] { comm.abort(); });
                             if (comm.rank() == 2) comm.recv({arena->image, 1}, 0);
                             Work last;
                             for (int i = 0; i < 20; ++i)
                               last = comm.allreduce(arena->buffer<float>(0, 100'000),
                                                     arena->on_stream({.async = true}));
                             last.wait();
                           })
                  .ranks(),
              std::vector{1});
  });
}

IN_EVERY_LAYOUT(Failures);

TEST(Host, AStoppedRankIsNamedAlone) {
  run_ranks(layout("memory_processes"), 4, [](Communicator& comm) {
    std::array pid{getpid()};
    comm.broadcast(pid, 2);
    const auto stop_for = [&](milliseconds time) {
      return std::jthread([&, time] {
        if (comm.rank() != 0) return;
        kill(pid[0], SIGSTOP);
        std::this_thread::sleep_for(time);
        kill(pid[0], SIGCONT);
      });
    };
    {
      const std::jthread stopper = stop_for(400ms);
      for (int i = 0; i < 2000; ++i) comm.barrier();
    }
    const std::jthread stopper = stop_for(3s);
    const Error error = expect_error(ErrorCode::timeout, {}, [&] {
      while (true) comm.barrier({.timeout = comm.rank() == 2 ? 60s : 1s});
    });
    EXPECT_EQ(error.ranks(), std::vector{2}) << error.what();
  });
}

}  // namespace
}  // namespace tutti::test
