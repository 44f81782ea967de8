// Calls in CUDA graphs, on every route. REPLAYS sets the length of the long run.

#include <cmath>
#include <fstream>
#include <numeric>

#include <tutti/cuda.h>

#include "tests/cuda/graph.h"
#include "tests/cuda/nccl_layout.h"
#include "tests/support/checks.h"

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

      if (comm.rank() != 1) usual.launch(arena->stream());
      if (comm.rank() == 1 && !is_late) odd.launch(arena->stream());
      arena->download(sums.bytes());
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

ON_EVERY_ROUTE(Graphs);

}  // namespace
}  // namespace tutti::test
