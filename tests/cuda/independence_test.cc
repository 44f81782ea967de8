// Device calls that must not hold each other up, and those that must.

#include <numeric>

#include <tutti/cuda.h>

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

TEST_P(Independence, GroupsOnSeparateStreamsFinishInAnyOrder) {
  const std::string& route = GetParam().config.route;
  const int groups = route == "peer" || route == "pinned" ? 8 : 4;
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

ON_EVERY_ROUTE(Independence);

}  // namespace
}  // namespace tutti::test
