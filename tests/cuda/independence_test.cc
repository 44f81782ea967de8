// Device calls that must not hold each other up, and those that must.

#include <numeric>

#include <tutti/cuda.h>

#include "tests/cuda/graph.h"
#include "tests/cuda/nccl_layout.h"
#include "tests/support/checks.h"

namespace tutti::test {
namespace {

using Independence = RouteTest;

TEST_P(Independence, AnOpenReceiveHoldsUpOnlyWhatUsesItsBuffer) {
  run(3, [&](Communicator& comm) {
    constexpr int kCount = 20'011;
    const auto arena = Arena::make(GetParam(), comm, 4 * kMiB);
    const auto open = Arena::make(GetParam(), comm, kMiB);
    comm.prepare({cuda::current_device()});
    check_messages(comm, *arena, 1, 100);
    const Buffer awaited = open->buffer<int>(0, kCount);
    std::iota(open->image_as<int>(), open->image_as<int>() + kCount, comm.rank());
    open->upload(4UL * kCount);
    open->download(4);

    Work receive;
    if (comm.rank() == 0) receive = comm.recv(awaited, 1, open->on_stream());
    for (const size_t count : {5, 100'003})
      check(comm, *arena, {.count = count, .exact_values = true});
    if (GetParam().hosts == TestLayout::Hosts::one && GetParam().config.route != "staged")
      check(comm, *arena, {.form = Form::alltoall, .count = 5001, .uneven = true});
    // NCCL keeps all of a rank's messages in one order.
    for (const auto& [source, target] : {std::pair{2, 0}, {0, 2}, {0, 1}}) {
      if (is_nccl()) break;
      *arena->image_as<int>() = 10 * comm.rank() + target;
      arena->upload(4);
      if (comm.rank() == source) comm.send(arena->buffer<int>(0, 1), target, arena->on_stream());
      if (comm.rank() == target) comm.recv(arena->buffer<int>(0, 1), source, arena->on_stream());
      arena->download(4);
      EXPECT_TRUE(comm.rank() != target || *arena->image_as<int>() == 10 * source + target);
    }
    EXPECT_TRUE(comm.rank() != 0 || !receive.test());
    comm.barrier();

    // On other streams, a collective waits for the receive, and a send for the collective.
    if (comm.rank() == 1) {
      std::this_thread::sleep_for(20ms);
      comm.send(awaited, 0, open->on_stream());
    }
    const Work sum = comm.allreduce(awaited, arena->on_stream());
    if (comm.rank() == 0) comm.send(awaited, 2, open->on_stream());
    if (comm.rank() == 2) comm.recv(open->buffer<int>(kCount, kCount), 0, open->on_stream());
    sum.wait();
    open->download(8UL * kCount);
    const int* image = open->image_as<int>() + (comm.rank() == 2 ? kCount : 0);
    for (int i = 0; i < kCount; ++i) ASSERT_EQ(image[i], 3 * i + 4);
  });
}

// A call without a stream is the first on one of the communicator's own, and CUDA may put a new
// stream's first kernel behind a stream that has several waiting.
TEST_P(Independence, SeveralOpenReceivesHoldUpNoFirstCallWithoutAStream) {
  run(3, [&](Communicator& world) {
    constexpr int kOpen = 3;
    constexpr int kCount = kOpen + 3;
    const auto arena = Arena::make(GetParam(), world, kMiB);
    const auto element = [&](size_t index) { return arena->buffer<int>(index, 1); };
    int* image = arena->image_as<int>();
    for (int round = 0; round < (is_emulated() || is_nccl() ? 2 : 8); ++round) {
      Communicator comm = world.split(0);
      comm.prepare({cuda::current_device()});
      check_messages(comm, *arena, 1, 100);
      const auto input = [&](int rank, int index) { return 1000 * round + 10 * rank + index; };
      std::iota(image, image + kCount, input(comm.rank(), 0));
      std::vector<int> expected(image, image + kCount);
      arena->upload(4UL * kCount);
      arena->download(4);
      world.barrier();

      std::vector<Work> open;
      for (int i = 0; i < kOpen && comm.rank() == 0; ++i) {
        open.push_back(comm.recv(element(i), 1, {.async = true}));
        expected[i] = input(1, i);
      }
      // NCCL keeps all of a rank's messages in one order.
      for (const auto& [source, target, index] : {std::array{0, 2, kOpen}, {2, 0, kOpen + 1}}) {
        if (is_nccl()) break;
        if (comm.rank() == source) comm.send(element(index), target);
        if (comm.rank() != target) continue;
        comm.recv(element(index), source);
        expected[index] = input(source, index);
      }
      comm.allreduce(element(kCount - 1), {.op = Op::max});
      expected.back() = input(2, kCount - 1);
      world.barrier();

      for (int i = 0; i < kOpen && comm.rank() == 1; ++i) comm.send(element(i), 0);
      for (const Work& receive : open) receive.wait();
      arena->download(4UL * kCount);
      ASSERT_EQ(std::vector(image, image + kCount), expected);
      world.barrier();
    }
  });
}

TEST_P(Independence, GroupsOnSeparateStreamsFinishInAnyOrder) {
  const std::string& route = GetParam().config.route;
  // Two ranks on simulated hosts have a host each, and so take `staged`.
  const bool is_local = GetParam().hosts == TestLayout::Hosts::one;
  const int groups = is_local && (route == "peer" || route == "pinned") ? 8 : 4;
  run(2, [&](Communicator& world) {
    const size_t count = is_emulated() ? 50'001 : 2'000'003;
    std::vector<Communicator> comms;
    std::vector<std::unique_ptr<Arena>> arenas;
    for (int i = 0; i < groups; ++i) {
      arenas.push_back(Arena::make(GetParam(), world, 4 * count));
      comms.emplace_back(world.split(0)).prepare({cuda::current_device()});
    }
    for (const size_t used : {count, size_t{1001}}) {
      for (int i = 0; i < groups; ++i) {
        std::iota(arenas[i]->image_as<int>(), arenas[i]->image_as<int>() + used, world.rank() + i);
        arenas[i]->upload(4 * used);
        arenas[i]->download(4);
      }
      world.barrier();
      for (int turn = 0; turn < groups; ++turn) {
        const int i = world.rank() == 0 ? turn : groups - 1 - turn;
        comms[i].allreduce(arenas[i]->buffer<int>(0, used), arenas[i]->on_stream());
      }
      for (int i = 0; i < groups; ++i) {
        arenas[i]->download(4 * used);
        comms[i].check();
        for (size_t j = 0; j < used; ++j) ASSERT_EQ(arenas[i]->image_as<int>()[j], 2 * (j + i) + 1);
      }
    }
  });
}

// Megatron asks for one hardware queue. Groups in different orders may then time out, but not hang.
TEST_P(Independence, OneHardwareQueueServesGroupsInTheSameOrder) {
  if (!GetParam().processes) GTEST_SKIP() << "threads on one GPU need a hardware queue each";
  const auto body = [&](Communicator& world) {
    constexpr int kCount = 20'011;
    std::array comms{world.split(0), world.split(0)};
    const std::array arenas{Arena::make(GetParam(), world, kMiB),
                            Arena::make(GetParam(), world, kMiB)};
    for (Communicator& comm : comms) comm.prepare({cuda::current_device()});
    const auto reduce_both = [&](int first) {
      for (const int i : {0, 1}) {
        std::iota(arenas[i]->image_as<int>(), arenas[i]->image_as<int>() + kCount,
                  world.rank() + i);
        arenas[i]->upload(4UL * kCount);
        arenas[i]->download(4);
      }
      world.barrier();
      for (const int i : {first, 1 - first})
        comms[i].allreduce(arenas[i]->buffer<int>(0, kCount), arenas[i]->on_stream());
      for (const int i : {0, 1}) {
        arenas[i]->download(4UL * kCount);
        comms[i].check();
        for (int j = 0; j < kCount; ++j) ASSERT_EQ(arenas[i]->image_as<int>()[j], 2 * (j + i) + 1);
      }
    };
    reduce_both(0);
    check_messages(comms[1], *arenas[1], 1, 3000);
    try {
      reduce_both(world.rank());
    } catch (const Error& error) {
      EXPECT_PRED_FORMAT2(testing::IsSubstring, "CUDA_DEVICE_MAX_CONNECTIONS", error.what());
    }
  };
  run_ranks(GetParam(), 2, body, [](int process) {
    if (is_nccl()) as_separate_hosts(process);
    set_variable("CUDA_DEVICE_MAX_CONNECTIONS", "1");
  });
}

TEST_P(Independence, AShortTimeoutDoesNotCutAnotherMessageShort) {
  run(2, [&](Communicator& comm) {
    const auto arena = Arena::make(GetParam(), comm, kMiB);
    comm.prepare({cuda::current_device()});
    check_messages(comm, *arena, 1, 100);
    const bool is_first = comm.rank() == 0;
    const auto pass = [&](bool to_first, size_t at, const Options& options) {
      const Buffer one = arena->buffer<int>(at, 1);
      return to_first == is_first ? comm.recv(one, 1 - comm.rank(), options)
                                  : comm.send(one, 1 - comm.rank(), options);
    };
    const Graph graph(arena->stream().get(), [&] { pass(true, 0, arena->on_stream()); });
    for (const bool in_graph : {false, true}) {
      *arena->image_as<int>() = 7 * comm.rank() + (in_graph ? 1 : 0);
      arena->upload(4);
      arena->download(4);
      comm.barrier();
      const auto pass_late = [&] {
        in_graph ? graph.launch(arena->stream()) : void(pass(true, 0, arena->on_stream()));
      };
      // NCCL keeps all of a rank's messages in one order.
      const bool is_open = is_first && !in_graph && !is_nccl();
      if (is_open) pass_late();
      pass(in_graph, 8, {.timeout = 700ms});
      if (!is_first) std::this_thread::sleep_for(1500ms);
      if (!is_open) pass_late();
      arena->download(4);
      EXPECT_EQ(*arena->image_as<int>(), in_graph ? 8 : 7);
    }
  });
}

TEST_P(Independence, DestroyingWaitsForAnOpenReceiveAndAbortEndsOne) {
  run(2, [&](Communicator& world) {
    const auto arena = Arena::make(GetParam(), world, kMiB);
    const Buffer one = arena->buffer<int>(0, 1);
    for (const bool aborts : {false, true}) {
      std::optional comm(world.split(0));
      comm->prepare({cuda::current_device()});
      check_messages(*comm, *arena, 1, 100);
      *arena->image_as<int>() = 5 + world.rank();
      arena->upload(4);
      arena->download(4);
      world.barrier();
      Work open;
      if (world.rank() == 0) open = comm->recv(one, 1, {.async = true});
      std::this_thread::sleep_for(world.rank() == 0 ? 100ms : 400ms);
      if (world.rank() == 1) aborts ? comm->abort() : void(comm->send(one, 0));
      comm.reset();
      if (aborts && world.rank() == 0)
        expect_error(ErrorCode::aborted, {"rank 1"}, [&] { open.wait(); });
      EXPECT_TRUE(aborts || open.test());
      arena->download(4);
      EXPECT_TRUE(aborts || *arena->image_as<int>() == 6);
      world.barrier();
    }
  });
}

TEST_P(Independence, CapturedCallsOnSeveralStreamsWaitForTheirBuffers) {
  run(2, [&](Communicator& comm) {
    constexpr int kCount = 20'011;
    const auto arena = Arena::make(GetParam(), comm, kMiB);
    comm.prepare({cuda::current_device()});
    const cuda::Stream branch(cuda::current_device());
    const cuda::Event event(cuda::current_device());
    const Buffer data = arena->buffer<int>(0, kCount);
    const Graph graph(arena->stream().get(), [&] {
      event.record(arena->stream());
      cuda::wait(branch, event);
      comm.rank() == 0 ? comm.recv(data, 1, {.stream = branch})
                       : comm.send(data, 0, {.stream = branch});
      comm.allreduce(data, arena->on_stream());
      event.record(branch);
      cuda::wait(arena->stream(), event);
    });
    for (int round = 0; round < 5; ++round) {
      int* image = arena->image_as<int>();
      std::iota(image, image + kCount, round + comm.rank());
      arena->upload(4UL * kCount);
      comm.barrier();
      if (comm.rank() == 1) std::this_thread::sleep_for(10ms);
      graph.launch(arena->stream());
      arena->download(4UL * kCount);
      for (int i = 0; i < kCount; ++i) ASSERT_EQ(image[i], 2 * (i + round + 1));
    }
  });
}

// On `shared-gpu` they all use the same scratch memory.
TEST_P(Independence, AlltoallvMixesWithCollectivesAndReplaysWithoutAWait) {
  run(3, [&](Communicator& comm) {
    constexpr size_t kPart = 150'001;
    constexpr size_t kAll = 3 * kPart;
    constexpr int kRounds = 3;
    const auto arena = Arena::make(GetParam(), comm, 4 * kAll * (kRounds + 1));
    comm.prepare({cuda::current_device()});
    int* image = arena->image_as<int>();
    std::iota(image, image + kAll * (kRounds + 1), comm.rank());
    arena->upload(arena->size);
    const auto sum = [&] { comm.allreduce(arena->buffer<int>(0, kAll), arena->on_stream()); };
    const std::vector<size_t> counts(3, kPart);
    std::optional<Graph> graph;
    for (int round = 1; round <= kRounds; ++round) {
      const Buffer parts = arena->buffer<int>(round * kAll, kAll);
      comm.alltoallv(parts, parts, counts, counts, arena->on_stream());
      if (round == 2) {
        // Making a graph can wait for another thread's kernel.
        if (!GetParam().processes) comm.barrier();
        graph.emplace(arena->stream().get(), sum);
        if (!GetParam().processes) comm.barrier();
      }
      graph ? graph->launch(arena->stream()) : sum();
    }
    arena->download(arena->size);
    for (size_t i = 0; i < kAll; ++i) ASSERT_EQ(image[i], 27 * (i + 1));
    for (size_t i = kAll; i < kAll * (kRounds + 1); ++i)
      ASSERT_EQ(image[i], i / kAll * kAll + comm.rank() * kPart + i % kPart + i % kAll / kPart);
  });
}

ON_EVERY_ROUTE(Independence);

}  // namespace
}  // namespace tutti::test
