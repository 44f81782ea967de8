// What a failure leaves on the GPU.

#include <cmath>

#include <tutti/cuda.h>

#include "core/clock.h"
#include "core/types.h"
#include "tests/cuda/graph.h"
#include "tests/support/checks.h"
#include "tests/support/scenario.h"

namespace tutti::test {
namespace {

using GpuFailures = LayoutTest;

TEST_P(GpuFailures, AFailedCallIsDoneOnlyWhenItsStreamHasPassedIt) {
  const TestLayout layout = as_processes(GetParam());
  run_ranks(layout, 2, [&](Communicator& world) {
    const auto arena = Arena::make(layout, world, 8 * kMiB);
    for (const bool by_next_call : {false, true}) {
      Communicator comm = world.split(0);
      check(comm, *arena, {.count = 5, .exact_values = true});
      world.barrier();
      arena->hold_up(500ms);
      const Work work = comm.allreduce(arena->buffer<int>(0, 2'000'000), arena->on_stream());
      world.barrier();
      comm.abort();
      EXPECT_FALSE(work.test());
      expect_error(ErrorCode::aborted, {},
                   [&] { by_next_call ? void(comm.barrier()) : work.wait(); });
      const cuda::Stream other(cuda::current_device());
      TUTTI_CHECK(cudaMemsetAsync(arena->data, 0x11, arena->size, other.get()));
      other.synchronize();
      arena->download(arena->size);
      EXPECT_EQ(std::count(arena->image, arena->image + arena->size, std::byte{0x11}), arena->size);
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Gpu, GpuFailures, testing::ValuesIn(device_layouts()),
                         testing::PrintToStringParamName());

TEST(GpuReplays, AfterADeathLeaveNanAndOneWarning) {
  SKIP_WITHOUT_GPU();
  SKIP_WITHOUT_PEER_ACCESS();
  const TestLayout layout = test::layout("peer_processes");
  // Each kind of kernel is the first to notice the death in one run, and follows a failed kernel in
  // the other runs.
  struct Kind {
    size_t offset;
    size_t count;
    Op op = Op::sum;
    bool is_registered = false;
    bool is_message = false;
  };
  const std::vector<Kind> kinds{{1, 1001},
                                {2000, 100'001},
                                {110'000, 80'001, Op::max},
                                {200'000, 1'500'003},
                                {2'400'000, 1'500'000},
                                {.offset = 1, .count = 1'500'001, .is_registered = true},
                                {.offset = 2'000'000, .count = 300'001, .is_message = true}};
  for (size_t first = 0; first < kinds.size(); ++first) {
    run_ranks(layout, 3,
              [&](Communicator& comm) {
                const auto plain = Arena::make(layout, comm, 16 * kMiB);
                const auto registered = Arena::make(layout, comm, 8 * kMiB, Memory::allocated);
                const auto buffer = [&](const Kind& kind) {
                  return (kind.is_registered ? registered : plain)
                      ->buffer<float>(kind.offset, kind.count);
                };
                const auto calls = [&] {
                  for (size_t i = 0; i < kinds.size(); ++i) {
                    const Kind& kind = kinds[(first + i) % kinds.size()];
                    Options options = plain->on_stream();
                    options.op = kind.op;
                    if (!kind.is_message) comm.allreduce(buffer(kind), options);
                    if (kind.is_message && comm.rank() < 2) comm.recv(buffer(kind), 2, options);
                    for (int peer = 0; kind.is_message && comm.rank() == 2 && peer < 2; ++peer)
                      comm.send(buffer(kind), peer, options);
                  }
                };
                calls();
                plain->download(4);
                cudaStream_t stream = plain->stream().get();
                cudaGraphExec_t replay = nullptr;
                TUTTI_CHECK(cudaGraphInstantiate(&replay, capture(stream, calls).get()));
                comm.barrier();
                if (comm.rank() == 2) die();

                testing::internal::CaptureStderr();
                for (int round = 0; round < 3; ++round) {
                  for (Arena* arena : {plain.get(), registered.get()})
                    TUTTI_CHECK(cudaMemsetAsync(arena->data, 0, arena->size, stream));
                  TUTTI_CHECK(cudaGraphLaunch(replay, stream));
                  TUTTI_CHECK(cudaStreamSynchronize(stream));
                  for (const Kind& kind : kinds) {
                    std::vector<float> got(kind.count + 2);
                    cuda::copy_to_host(got.data(), static_cast<float*>(buffer(kind).data()) - 1,
                                       got.size());
                    EXPECT_EQ(std::count_if(got.begin(), got.end(),
                                            [](float x) { return std::isnan(x); }),
                              kind.count)
                        << kind.count << " elements, round " << round;
                    EXPECT_EQ(got.front() + got.back(), 0);
                  }
                }
                const std::string log = testing::internal::GetCapturedStderr();
                EXPECT_NE(log.find("lost rank 2"), std::string::npos) << log;
                EXPECT_EQ(log.find("warning"), log.rfind("warning")) << log;
              },
              {}, {2});
  }
}

// A failed kernel stops after more steps on one rank than on another. If later kernels still ran,
// they would take the words of another replay for this one's.
TEST(GpuReplays, AfterAnAbortNoRankTakesTheDataOfAnotherReplay) {
  SKIP_WITHOUT_GPU();
  TestLayout layout = test::layout("peer");
  layout.config.max_blocks = 2;
  enum class Kind : uint8_t { one_shot, two_shot, maximum, norm };
  run_ranks(layout, 2, [&](Communicator& world) {
    const auto arena = Arena::make(layout, world, 8 * kMiB);
    for (const Kind kind : {Kind::one_shot, Kind::two_shot, Kind::maximum, Kind::norm}) {
      Communicator comm = world.split(0);
      comm.prepare({cuda::current_device()});
      const size_t count = kind == Kind::two_shot ? 4001 : 61;
      const auto part = [&](size_t index) { return arena->buffer<float>(index * count, count); };
      const Graph graph(arena->stream().get(), [&] {
        comm.allreduce(arena->buffer<float>(100'000, 1'000'001), arena->on_stream());
        if (kind == Kind::norm)
          comm.allreduce_rms_norm(part(1), part(2), part(3), part(0), 0, arena->on_stream());
        else
          comm.allreduce(part(1), part(0),
                         arena->on_stream({.op = kind == Kind::maximum ? Op::max : Op::sum}));
      });
      world.barrier();
      comm.abort();
      for (int turn = 0; turn < 6; ++turn) {
        world.barrier();
        if (turn % 2 != world.rank()) continue;
        auto* image = arena->image_as<float>();
        std::fill_n(image, 4 * count, turn + 1);
        arena->upload(16 * count);
        graph.launch(arena->stream());
        arena->download(4 * count);
        EXPECT_EQ(std::count_if(image, image + count, [](float x) { return std::isnan(x); }), count)
            << "kind " << static_cast<int>(kind) << ", turn " << turn;
      }
      world.barrier();
    }
  });
}

}  // namespace
}  // namespace tutti::test
