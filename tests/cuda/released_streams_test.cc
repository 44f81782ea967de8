// A failure releases a rank's stream, and the calls that are queued there run on undefined data.
// No other rank may take that for a result, however late it hears of the failure.

#include <unistd.h>

#include <csignal>
#include <fstream>
#include <numeric>

#include <tutti/cuda.h>

#include "core/tuning_table.h"
#include "tests/cuda/graph.h"
#include "tests/support/checks.h"

namespace tutti::test {
namespace {

constexpr int kChainRanks = 4;

void abort_unannounced(Communicator& comm) {
  hold_up_monitors(400ms);
  comm.abort();
}

// Whether `comm` still seems to work. Only rank 0's abort may end it, which counts as its loss if
// no word of it comes.
bool passes_its_check(const Communicator& comm) try {
  comm.check();
  return true;
} catch (const Error& error) {
  EXPECT_TRUE(error.code() == ErrorCode::aborted || error.code() == ErrorCode::peer_lost)
      << error.what();
  EXPECT_EQ(error.ranks(), std::vector{0}) << error.what();
  return false;
}

// Each brings rank 1's data to all ranks. On simulated hosts, ranks 0 and 2 share one.
enum class Chain : uint8_t { messages, collectives, broadcast_and_message };

class ChainOfCalls {
 public:
  static constexpr size_t kPart = 25;
  static constexpr size_t kCount = kChainRanks * kPart;
  static constexpr size_t kBytes = (kCount + kPart) * sizeof(int);

  ChainOfCalls(Communicator& comm, Arena& arena, Chain chain)
      : comm_(comm), arena_(arena), chain_(chain), whole_(arena.buffer<int>(0, kCount)) {}

  void fill(int first) const {
    int* image = arena_.image_as<int>();
    std::iota(image, image + kCount + kPart, comm_.rank() == 1 ? first : comm_.rank());
    arena_.upload(kBytes);
  }

  void call() const {
    if (chain_ == Chain::messages) {
      pass(1, 0);
      pass(0, 2);
    } else {
      comm_.broadcast(whole_, 1, arena_.on_stream());
    }
    if (chain_ == Chain::collectives)
      comm_.reduce_scatter(whole_, arena_.buffer<int>(kCount, kPart), arena_.on_stream());
    else
      pass(2, 3);
  }

  void expect(int first) const {
    const int* image = arena_.image_as<int>();
    for (size_t i = 0; i < kCount; ++i) ASSERT_EQ(image[i], first + i);
    for (size_t i = 0; i < kPart && chain_ == Chain::collectives; ++i)
      ASSERT_EQ(image[kCount + i], kChainRanks * (first + comm_.rank() * kPart + i));
  }

 private:
  void pass(int from, int to) const {
    if (comm_.rank() == from) comm_.send(whole_, to, arena_.on_stream());
    if (comm_.rank() == to) comm_.recv(whole_, from, arena_.on_stream());
  }

  Communicator& comm_;
  Arena& arena_;
  Chain chain_;
  Buffer whole_;
};

// The calls succeed once. Then rank 0 fails while it waits for rank 1.
void check_chain(Communicator& world, Arena& arena, Chain chain, bool in_graph) {
  SCOPED_TRACE(fmt::format("chain {}, in a graph: {}", static_cast<int>(chain), in_graph));
  Communicator comm = world.split(0);
  comm.prepare({cuda::current_device()});
  const ChainOfCalls calls(comm, arena, chain);
  std::optional<Graph> graph;
  if (in_graph) graph.emplace(arena.stream().get(), [&] { calls.call(); });
  for (const bool fails : {false, true}) {
    const int first = fails ? 7000 : 3000;
    calls.fill(first);
    world.barrier();
    if (fails && comm.rank() == 1) arena.hold_up(150ms);
    graph ? graph->launch(arena.stream()) : calls.call();
    world.barrier();
    if (fails && comm.rank() == 0) abort_unannounced(comm);
    arena.download(ChainOfCalls::kBytes);
    if (passes_its_check(comm))
      calls.expect(first);
    else
      EXPECT_TRUE(fails);
    world.barrier();
  }
}

void check_chains(const TestLayout& layout, std::initializer_list<Chain> chains) {
  run_ranks(layout, kChainRanks, [&](Communicator& world) {
    const auto arena = Arena::make(layout, world, kMiB);
    for (const Chain chain : chains) {
      for (const bool in_graph : {false, true}) check_chain(world, *arena, chain, in_graph);
    }
  });
}

using ReleasedStreams = LayoutTest;

TEST_P(ReleasedStreams, PassNoResultOn) {
  check_chains(as_processes(GetParam()),
               {Chain::messages, Chain::collectives, Chain::broadcast_and_message});
}

TEST_P(ReleasedStreams, AShrinkOfAHealthyCommunicatorWarnsNobody) {
  run_ranks(GetParam(), 3, [&](Communicator& world) {
    const auto arena = Arena::make(GetParam(), world, kMiB);
    Communicator comm = world.split(0);
    check(comm, *arena, {.count = 101, .exact_values = true});
    world.barrier();
    if (comm.rank() != 0) std::this_thread::sleep_for(200ms);
    comm.check();
    expect_working(comm.shrink());
  });
}

INSTANTIATE_TEST_SUITE_P(Gpu, ReleasedStreams, testing::ValuesIn(device_layouts()),
                         testing::PrintToStringParamName());

TEST(GpuReleasedStreams, PassNoResultFromOneTunedRouteToAnother) {
  SKIP_WITHOUT_GPU();
  const TemporaryDirectory directory;
  const TestLayout tuned{"tuned", true, true, {.tuning = directory.path() / "table.json"}};
  std::ofstream(tuned.config.tuning)
      << TuningTable{{{kChainRanks, 1, true, "broadcast", 0, RouteKind::staged}}}.to_json();
  check_chains(tuned, {Chain::collectives});
}

TEST(GpuReleasedStreams, PassNoResultOnWhereHostCallsTakeTheNetworkRoute) {
  SKIP_WITHOUT_GPU();
  check_chains({"network", true, true, {.route = "network"}}, {Chain::messages});
}

// Well below the grace period, after which any wait ends.
constexpr auto kPromptly = 5s;

TEST(GpuReleasedStreams, ARankThatDiesBeforeItAnnouncesItsFailureIsNamedPromptly) {
  SKIP_WITHOUT_GPU();
  const TestLayout staged{"staged", true, true, {.route = "staged"}};
  const auto body = [&](Communicator& world) {
    const auto arena = Arena::make(staged, world, kMiB);
    check(world, *arena, {.count = 101, .exact_values = true});
    world.barrier();
    if (world.rank() == 0) {
      std::this_thread::sleep_for(200ms);
      abort_unannounced(world);
      (void)raise(SIGKILL);
    }
    const Deadline limit = Clock::now() + kPromptly;
    expect_error(ErrorCode::peer_lost, {"rank 0"}, [&] {
      for (; Clock::now() < limit; std::this_thread::sleep_for(10ms)) world.check();
    });
    EXPECT_LT(Clock::now(), limit);
  };
  run_ranks(staged, 3, body, {}, {0});
}

// The exit handler is older than the communicator, and waits for the stream as cudaFree would.
TEST(GpuReleasedStreams, AFailureEndsAnOpenSendDuringExit) {
  SKIP_WITHOUT_GPU();
  static cudaStream_t stream = nullptr;
  const TestLayout staged = layout("staged");
  const auto body = [&](Communicator& world) {
    constexpr size_t kCount = 4 * kMiB;
    const auto arena = Arena::make(staged, world, kCount * sizeof(int));
    const Buffer first = arena->buffer<int>(0, 1);
    world.rank() == 0 ? world.send(first, 1, arena->on_stream())
                      : world.recv(first, 0, arena->on_stream());
    arena->download(4);
    world.barrier();
    if (world.rank() == 1) {
      std::this_thread::sleep_for(2s);  // Until the exit has begun to hold the threads.
      world.abort();
      return std::this_thread::sleep_for(500ms);
    }
    world.send(arena->buffer<int>(0, kCount), 1, arena->on_stream());
    std::this_thread::sleep_for(200ms);
    stream = arena->stream().get();
    exit(0);  // NOLINT(concurrency-mt-unsafe)
  };
  run_ranks(staged, 2, body, [](int rank) {
    if (rank != 0) return;
    TUTTI_CHECK(cudaFree(nullptr));  // So that CUDA's own exit handler runs after this one.
    (void)atexit([] {
      const Deadline limit = Clock::now() + kPromptly;
      _exit(cudaStreamSynchronize(stream) == cudaSuccess && Clock::now() < limit ? 0 : 1);
    });
  });
}

// Rank 0 has queued more calls than `staged` has slots, and the others come late to the first.
TEST(GpuReleasedStreams, OverwriteNoChunkThatIsBeingSent) {
  SKIP_WITHOUT_GPU();
  const TestLayout staged{"staged", true, true, {.route = "staged"}};
  run_ranks(staged, kChainRanks, [&](Communicator& world) {
    constexpr size_t kCount = 262'144;
    constexpr size_t kCalls = 6;
    const auto arena = Arena::make(staged, world, kCalls * kCount * sizeof(int));
    int* image = arena->image_as<int>();
    for (int round = 0; round < 3; ++round) {
      Communicator comm = world.split(0);
      const auto call = [&](size_t index) {
        comm.allreduce(arena->buffer<int>(index * kCount, kCount),
                       arena->on_stream({.op = Op::max}));
      };
      call(0);
      arena->download(4);
      for (size_t i = 0; i < kCalls * kCount; ++i)
        image[i] = comm.rank() == 0 ? static_cast<int>(100 + i) : comm.rank();
      arena->upload(arena->size);
      world.barrier();
      if (comm.rank() == 0) {
        for (size_t index = 0; index < kCalls; ++index) call(index);
        std::this_thread::sleep_for(100ms);
        abort_unannounced(comm);
      }
      world.barrier();
      try {
        call(0);
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the check shows it again.
      }
      arena->download(kCount * sizeof(int));
      const bool has_result = passes_its_check(comm);
      for (size_t i = 0; i < kCount && has_result; ++i) ASSERT_EQ(image[i], 100 + i);
      world.barrier();
    }
  });
}

}  // namespace
}  // namespace tutti::test
