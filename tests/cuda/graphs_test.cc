// Calls in CUDA graphs, on every route. REPLAYS sets the length of the long run.

#include <cmath>
#include <fstream>
#include <numeric>

#include <tutti/cuda.h>

#include "tests/cuda/graph.h"
#include "tests/cuda/nccl_layout.h"
#include "tests/support/checks.h"
#include "tests/virtual_gpus/virtual_gpus.h"

namespace tutti::test {
namespace {

using Graphs = RouteTest;

// A small sum of floats and a larger one of integers, in place.
class TwoSums {
 public:
  static constexpr size_t kSmall = 257;
  static constexpr size_t kLarge = 30'011;

  TwoSums(Communicator& comm, Arena& arena, size_t first = 0)
      : comm_(comm), arena_(arena), first_(first) {}

  void call(milliseconds timeout = {}) const {
    const Options options = arena_.on_stream({.timeout = timeout});
    comm_.allreduce(arena_.buffer<float>(first_, kSmall), options);
    comm_.allreduce(arena_.buffer<int>(first_ + kSmall, kLarge), options);
  }
  void fill(int round) const {
    for (size_t i = 0; i < kSmall; ++i)
      arena_.image_as<float>()[first_ + i] =
          static_cast<float>(term(round, i) * (comm_.rank() + 1));
    for (size_t i = 0; i < kLarge; ++i)
      arena_.image_as<int>()[first_ + kSmall + i] = term(round, i) * (comm_.rank() + 1);
  }
  // After `times` calls, and a download.
  void expect(int round, int times = 1) const {
    int factor = comm_.size() * (comm_.size() + 1) / 2;
    while (--times > 0) factor *= comm_.size();
    for (size_t i = 0; i < kSmall; ++i)
      ASSERT_EQ(arena_.image_as<float>()[first_ + i], term(round, i) * factor) << "round " << round;
    for (size_t i = 0; i < kLarge; ++i)
      ASSERT_EQ(arena_.image_as<int>()[first_ + kSmall + i], term(round, i) * factor);
  }
  size_t bytes() const { return 4 * (first_ + kSmall + kLarge); }

 private:
  static int term(int round, size_t i) { return static_cast<int>((7 * i + round) % 1009); }

  Communicator& comm_;
  Arena& arena_;
  size_t first_;
};

TEST_P(Graphs, EveryCallReplaysBetweenOrdinaryOnes) {
  const bool exact = !GetParam().in_rank_order;
  const auto body = [&](Communicator& comm) {
    const auto arena = Arena::make(GetParam(), comm, 8 * kMiB);
    const Buffer one = arena->buffer<int>(0, 1);
    capture(arena->stream().get(), [&] {
      expect_error(ErrorCode::unsupported, {"prepare()"},
                   [&] { comm.allreduce(one, arena->on_stream()); });
    });
    comm.prepare({cuda::current_device()});
    std::mt19937_64 random(comm.size());
    for (int i = 0; i < (GetParam().calls >= 10'000 ? 120 : 30); ++i) {
      arena->in_graphs = i % 4 != 3;
      check(comm, *arena, Scenario::random(random, comm.size(), 40 * kKiB, exact));
    }
    for (const bool in_graphs : {true, false, true}) {
      arena->in_graphs = in_graphs;
      check_messages(comm, *arena, 3, in_graphs ? 300'000 : 3000);
    }
    check_batch(comm, *arena, 20, 500);
    check_replicas(comm, *arena, 2, 1003);
    const auto registered = Arena::make(GetParam(), comm, kMiB, Memory::allocated);
    registered->in_graphs = true;
    for (const Form form : {Form::allreduce, Form::allgather})
      check(comm, *registered,
            {.form = form, .count = 20'003, .scaled = true, .exact_values = exact});
  };
  run(3, body, true);
}

// The inputs change on the GPU, so that many replays are in flight. One rank falls behind.
TEST_P(Graphs, ManyReplaysAreRightAndCounted) {
  const int replays = number_from_environment("REPLAYS", std::min(2000, GetParam().calls / 10));
  run(3, [&](Communicator& comm) {
    constexpr size_t kCount = 3001;
    constexpr int kBatch = 100;
    const auto arena = Arena::make(GetParam(), comm, kMiB);
    comm.prepare({cuda::current_device()});
    cudaStream_t stream = arena->stream().get();
    auto* data = reinterpret_cast<int*>(arena->data);
    // A float below the least normal one has the bits of an integer, and adds like one.
    const auto calls = [&] {
      launch_increment(data, kCount, stream);
      comm.allreduce(arena->buffer<float>(0, 101), arena->buffer<float>(kCount, 101),
                     arena->on_stream());
      comm.allreduce(arena->buffer<int>(101, kCount - 101),
                     arena->buffer<int>(kCount + 101, kCount - 101), arena->on_stream());
      launch_add(data + 2 * kCount, data + kCount, kCount, stream);
    };
    launch_increment(data, 1, stream);  // Loading a kernel waits for the other threads' kernels.
    launch_add(data, data, 1, stream);
    arena->hold_up(0ms);
    const Graph graph(stream, calls);
    auto* image = arena->image_as<uint32_t>();
    std::fill_n(image, 3 * kCount, 0);
    std::iota(image, image + kCount, 10 * comm.rank());
    arena->upload(12 * kCount);
    comm.barrier();
    const Counters before = comm.counters();
    std::vector<uint32_t> totals(kCount);
    for (int done = 0; done < replays;) {
      for (const int end = std::min(done + kBatch, replays); done < end;) {
        if (++done % 37 == 1 && comm.rank() == 1) arena->hold_up(1ms);
        graph.launch(stream);
        for (size_t i = 0; i < kCount; ++i) totals[i] += 3 * (i + done) + 30;
      }
      arena->download(12 * kCount);
      ASSERT_TRUE(std::equal(totals.begin(), totals.end(), image + 2 * kCount)) << done;
    }
    // A thread may count the last replay a moment after it has ended.
    for (const Countdown countdown(5s);
         comm.counters().calls < before.calls + 2UL * replays && !countdown.is_over();)
      std::this_thread::sleep_for(1ms);
    EXPECT_EQ(comm.counters().calls - before.calls, 2 * replays);
    EXPECT_EQ(comm.counters().bytes - before.bytes, 4 * kCount * replays);
  });
}

TEST_P(Graphs, ThatOverlapRunInTurnOrFail) {
  run(2, [&](Communicator& comm) {
    const auto arena = Arena::make(GetParam(), comm, kMiB);
    comm.prepare({cuda::current_device()});
    const cuda::Stream other(cuda::current_device());
    const std::array sums{TwoSums(comm, *arena), TwoSums(comm, *arena, 40'000)};
    const Graph first(arena->stream().get(), [&] { sums[0].call(); });
    const Graph second(arena->stream().get(), [&] { sums[1].call(); });
    arena->hold_up(0ms);
    for (int round = 0; round < 20; ++round) {
      for (const TwoSums& one : sums) one.fill(round);
      arena->upload(sums[1].bytes());
      cuda::synchronize(arena->stream());
      comm.barrier();
      // Rank 0's calls are both under way before rank 1 starts.
      if (comm.rank() == 1) std::this_thread::sleep_for(3ms);
      second.launch(other);
      round % 2 == 0 ? first.launch(arena->stream()) : sums[0].call();
      other.synchronize();
      try {
        arena->download(sums[1].bytes());
      } catch (const Error& error) {
        // Only kernels take their turns in the order in which they start.
        EXPECT_EQ(error.code(), ErrorCode::mismatch) << error.what();
        EXPECT_TRUE(GetParam().in_rank_order && GetParam().name != "shared_gpu");
        return;
      }
      for (const TwoSums& one : sums) one.expect(round);
    }
  });
}

TEST_P(Graphs, OtherGraphsAreAMismatchAndALateRankIsNamed) {
  run(3, [&](Communicator& world) {
    const auto arena = Arena::make(GetParam(), world, kMiB);
    for (const bool is_late : {false, true}) {
      Communicator comm = world.split(0);
      comm.prepare({cuda::current_device()});
      const TwoSums sums(comm, *arena);
      const Graph usual(arena->stream().get(), [&] { sums.call(is_late ? 1s : 0s); });
      const Graph odd(arena->stream().get(), [&] { sums.call(); });
      sums.fill(1);
      arena->upload(sums.bytes());
      world.barrier();
      odd.launch(arena->stream());
      arena->download(sums.bytes());
      sums.expect(1);
      world.barrier();

      // Rank 2 first waits for rank 0 too, which then comes.
      if (comm.rank() == 0) std::this_thread::sleep_for(100ms);
      if (comm.rank() != 1) usual.launch(arena->stream());
      if (comm.rank() == 1 && !is_late) odd.launch(arena->stream());
      arena->download(sums.bytes());
      // In the barrier, the late rank would wait for the others in turn, and close a cycle.
      if (comm.rank() == 1 && is_late) {
        expect_error(ErrorCode::timeout, {"rank 1"}, [&] {
          for (;; std::this_thread::sleep_for(1ms)) comm.check();
        });
      }
      if (comm.rank() != 1) {
        const Error error =
            expect_error(is_late ? ErrorCode::timeout : ErrorCode::mismatch,
                         {is_late ? "rank 1" : "different graphs"}, [&] { comm.check(); });
        EXPECT_TRUE(!is_late || error.ranks() == std::vector{1}) << error.what();
      }
      const bool is_undefined = is_nccl() ||
                                (GetParam().name == "shared_gpu" && comm.rank() != 0) ||
                                GetParam().hosts != TestLayout::Hosts::one;
      EXPECT_TRUE(comm.rank() == 1 || is_undefined || std::isnan(*arena->image_as<float>()));
      world.barrier();
    }
  });
}

TEST_P(Graphs, OutliveTheirCommunicatorAndShowInItsTrace) {
  const TemporaryDirectory directory;
  TestLayout traced = GetParam();
  traced.config.trace = directory.path() / "trace.json";
  const auto body = [&](Communicator& world) {
    const auto arena = Arena::make(GetParam(), world, kMiB);
    std::optional<Graph> graph;
    {
      Communicator comm = world.split(0);
      comm.prepare({cuda::current_device()});
      const TwoSums sums(comm, *arena);
      graph.emplace(arena->stream().get(), [&] {
        sums.call();
        const int peer = 1 - comm.rank();
        comm.exchange({{arena->buffer<int>(50'000, 9), peer}},
                      {{arena->buffer<int>(60'000, 9), peer}}, arena->on_stream());
      });
      sums.fill(0);
      arena->upload(sums.bytes());
      world.barrier();
      for (int i = 0; i < 3; ++i) graph->launch(arena->stream());
    }
    arena->download(kMiB);
    TwoSums(world, *arena).expect(0, 3);
    world.barrier();
    for (int i = 0; i < 2 && world.rank() == 0; ++i) graph->launch(arena->stream());
    arena->download(4);
    world.barrier();
    graph.reset();
    check(world, *arena, {.count = 1001, .exact_values = true});
  };
  run(2, body, false, traced);
  std::ifstream trace(traced.config.trace);
  int replays = 0;
  for (std::string line; std::getline(trace, line);)
    replays += line.find(R"("replay":)") != std::string::npos ? 1 : 0;
  EXPECT_EQ(replays, 2 * 3 * 3);
}

// An exchange of floats round the ring, of several chunks.
class RingShift {
 public:
  static constexpr size_t kCount = 600'001;
  static constexpr size_t kBytes = 8 * kCount;

  RingShift(Communicator& comm, Arena& arena)
      : comm_(comm), arena_(arena), previous_((comm.rank() + comm.size() - 1) % comm.size()) {}

  void call() const {
    comm_.exchange({{arena_.buffer<float>(0, kCount), (comm_.rank() + 1) % comm_.size()}},
                   {{arena_.buffer<float>(kCount, kCount), previous_}}, arena_.on_stream());
  }
  void expect_replay(const Graph& graph, int round) const {
    auto* image = arena_.image_as<float>();
    std::iota(image, image + kCount, static_cast<float>(10 * round + comm_.rank()));
    arena_.upload(kBytes / 2);
    graph.launch(arena_.stream());
    arena_.download(kBytes);
    for (size_t i = 0; i < kCount; ++i) ASSERT_EQ(image[kCount + i], i + 10 * round + previous_);
  }

 private:
  Communicator& comm_;
  Arena& arena_;
  int previous_;
};

TEST_P(Graphs, WithMessagesSurviveASuspensionAndEndAfterAFailure) {
  run(3, [&](Communicator& world) {
    const auto arena = Arena::make(GetParam(), world, RingShift::kBytes);
    Communicator comm = world.split(0);
    comm.prepare({cuda::current_device()});
    const RingShift shift(comm, *arena);
    const Graph graph(arena->stream().get(), [&] { shift.call(); });
    world.barrier();
    shift.expect_replay(graph, 0);
    detail::suspend(comm);
    detail::resume(comm);
    shift.expect_replay(graph, 1);
    world.barrier();

    if (comm.rank() == 1) {
      std::this_thread::sleep_for(100ms);
      comm.abort();
    }
    for (int i = 0; i < 3 && comm.rank() != 1; ++i) graph.launch(arena->stream());
    arena->download(RingShift::kBytes);
    expect_error(ErrorCode::aborted, {"rank 1"}, [&] { comm.barrier(); });
    EXPECT_TRUE(comm.rank() != 2 || is_nccl() ||
                std::isnan(arena->image_as<float>()[2 * RingShift::kCount - 1]));

    comm = comm.shrink();
    comm.prepare({cuda::current_device()});
    const Graph again(arena->stream().get(), [&] { shift.call(); });
    world.barrier();
    graph.launch(arena->stream());
    arena->download(4);
    shift.expect_replay(again, 2);
    world.barrier();
  });
}

// The ranks have all made the captured call, so only a wait shows who has missed a replay.
TEST_P(Graphs, ARankThatLeavesInsteadOfReplayingIsNamedAtOnce) {
  TestLayout patient = GetParam();
  patient.config.timeout = 40s;
  const auto body = [&](Communicator& world) {
    const auto arena = Arena::make(GetParam(), world, kMiB);
    for (const bool shrinks : {false, true}) {
      if (!shrinks && !GetParam().processes) continue;  // Closing waits for all threads' replays.
      Communicator parent = world.split(0);
      std::optional comm(parent.split(0));
      comm->prepare({cuda::current_device()});
      const TwoSums sums(*comm, *arena);
      const Graph graph(arena->stream().get(), [&] { sums.call(); });
      // The captured calls are too old for the flight recorder.
      for (int i = 0; i < 1100 && shrinks; ++i) comm->broadcast(Buffer(&i, 1), 0);
      world.barrier();
      graph.launch(arena->stream());
      arena->download(4);
      world.barrier();

      if (world.rank() == 1) {
        shrinks ? parent.abort() : comm.reset();
      } else {
        const Countdown countdown(patient.config.timeout / 4);
        graph.launch(arena->stream());
        arena->download(4);
        EXPECT_FALSE(countdown.is_over());
        const Error error = expect_error(shrinks ? ErrorCode::aborted : ErrorCode::mismatch,
                                         {"rank 1"}, [&] { comm->check(); });
        EXPECT_EQ(error.job_ranks(), std::vector{1});
      }
      EXPECT_TRUE(!shrinks || parent.shrink().size() == 3);
      world.barrier();
    }
  };
  run(3, body, false, patient);
}

TEST_P(Graphs, CapturedOverAndOverTakeNoMoreMemoryOrThreads) {
  run(2, [&](Communicator& comm) {
    const auto arena = Arena::make(GetParam(), comm, kMiB);
    comm.prepare({cuda::current_device()});
    const TwoSums sums(comm, *arena);
    const int peer = 1 - comm.rank();
    const auto calls = [&] {
      sums.call();
      comm.exchange({{arena->buffer<int>(50'000, 9), peer}},
                    {{arena->buffer<int>(60'000, 9), peer}}, arena->on_stream());
    };
    std::array<size_t, 2> heap{};
    std::array<size_t, 2> threads{};
    for (const int half : {0, 1}) {
      for (int i = 0; i < 150; ++i) capture(arena->stream().get(), calls);
      std::this_thread::sleep_for(1500ms);  // Destroyed graphs are forgotten once a second.
      comm.barrier();
      heap[half] = heap_bytes();
      threads[half] = count_entries("/proc/self/task");
      comm.barrier();
    }
    // NCCL, a real driver and the virtual GPUs keep memory of their own.
    EXPECT_TRUE(is_nccl() || !is_emulated() || virtual_machine() != nullptr ||
                heap[1] < heap[0] + 12 * kKiB)
        << heap[0] << " " << heap[1];
    EXPECT_LE(threads[1], threads[0]);
    sums.fill(5);
    arena->upload(sums.bytes());
    arena->in_graphs = true;
    arena->run(comm, calls);
    arena->download(sums.bytes());
    sums.expect(5);
  });
}

TEST_P(Graphs, ReplicasThatAreOnlyPartlyCapturedAreRefused) {
  run(2, [&](Communicator& comm) {
    const auto arena = Arena::make(GetParam(), comm, kMiB);
    comm.prepare({cuda::current_device()});
    const cuda::Stream outside(cuda::current_device());
    const Replica captured{arena->buffer<int>(0, 8), arena->stream()};
    for (const StreamView stream : {StreamView(outside), StreamView()}) {
      const Replica other{arena->buffer<int>(8, 8), stream};
      capture(arena->stream().get(), [&] {
        for (const auto& replicas : {std::vector{captured, other}, {other, captured}})
          expect_error(ErrorCode::invalid_argument, {"capture"},
                       [&] { comm.allreduce_multi(replicas); });
      });
    }
    check(comm, *arena, {.count = 1001, .exact_values = true});
  });
}

TEST_P(Graphs, DoNotKeepAProcessFromExiting) {
  if (!GetParam().processes) GTEST_SKIP() << "it needs a process for each rank";
  run(2, [&](Communicator& comm) {
    const auto arena = Arena::make(GetParam(), comm, RingShift::kBytes);
    comm.prepare({cuda::current_device()});
    const RingShift shift(comm, *arena);
    const TwoSums sums(comm, *arena);
    const Graph graph(arena->stream().get(), [&] {
      shift.call();
      sums.call();
    });
    for (int i = 0; i < 4 + comm.rank(); ++i) graph.launch(arena->stream());
    if (comm.rank() == 0) std::exit(0);  // NOLINT(concurrency-mt-unsafe)
    expect_error(ErrorCode::peer_lost, {"rank 0"}, [&] { arena->download(4); });
  });
}

ON_EVERY_ROUTE(Graphs);

using StagedGraphs = LayoutTest;
INSTANTIATE_TEST_SUITE_P(Gpu, StagedGraphs,
                         testing::Values(layout("staged"), layout("hierarchical")),
                         testing::PrintToStringParamName());

// Each rank is the root of its own graph, so neither receives anything that it could compare.
TEST_P(StagedGraphs, WhatAnotherGraphSentIsNotTakenForALaterReplays) {
  run_ranks(GetParam(), 2, [&](Communicator& world) {
    const auto arena = Arena::make(GetParam(), world, kMiB);
    Communicator comm = world.split(0);
    comm.prepare({cuda::current_device()});
    std::vector<Graph> from;
    for (const int root : {0, 1}) {
      from.emplace_back(arena->stream().get(), [&] {
        comm.broadcast(arena->buffer<int>(0, 5), root, arena->on_stream());
      });
    }
    for (const int root : {comm.rank(), 0}) from[root].launch(arena->stream());
    arena->download(4);
    if (comm.rank() == 1)
      expect_error(ErrorCode::mismatch, {"different graphs"}, [&] { comm.check(); });
    world.barrier();
  });
}

// On two hosts, rank 0 has no part, and so nothing to do between them.
TEST_P(StagedGraphs, TheFirstReplayMayLeaveARankOut) {
  run_ranks(GetParam(), 3, [&](Communicator& comm) {
    const auto arena = Arena::make(GetParam(), comm, kMiB);
    comm.prepare({cuda::current_device()});
    const std::vector<size_t> counts{0, 0, 11};
    const Graph graph(arena->stream().get(), [&] {
      comm.allgatherv(arena->buffer<int>(11, counts[comm.rank()]), arena->buffer<int>(0, 11),
                      counts, arena->on_stream());
    });
    for (int round = 0; round < 3; ++round) {
      std::iota(arena->image_as<int>(), arena->image_as<int>() + 22, 100 * comm.rank() + round);
      arena->upload(88);
      graph.launch(arena->stream());
      arena->download(44);
      comm.check();
      for (int i = 0; i < 11; ++i) ASSERT_EQ(arena->image_as<int>()[i], 211 + round + i);
    }
  });
}

}  // namespace
}  // namespace tutti::test
