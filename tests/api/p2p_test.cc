// Sends and receives.

#include <thread>

#include "core/types.h"
#include "tests/support/checks.h"

namespace tutti::test {
namespace {

using P2p = LayoutTest;

int value(int rank, size_t index) { return static_cast<int>(index % 1'000'003) * 7 + rank; }

void fill(int* data, size_t count, int rank) {
  for (size_t i = 0; i < count; ++i) data[i] = value(rank, i);
}

bool holds(const int* data, size_t count, int rank, size_t first = 0) {
  size_t i = 0;
  while (i < count && data[i] == value(rank, first + i)) ++i;
  return i == count;
}

TEST_P(P2p, PassMessagesOfAnySize) {
  run_ranks(GetParam(), 3, [&](Communicator& comm) {
    constexpr size_t kMax = 1'400'003;
    const auto arena = Arena::make(GetParam(), comm, 8 * kMax);
    const int next = (comm.rank() + 1) % 3;
    const int previous = (comm.rank() + 2) % 3;
    int* image = arena->image_as<int>();
    for (const size_t count :
         {size_t{0}, size_t{1}, size_t{4096}, size_t{4097}, size_t{262'144}, kMax}) {
      for (const int distance : {1, 0}) {
        fill(image, count, comm.rank());
        std::fill_n(image + count, count, -1);
        arena->upload(8 * count, comm.rank() == 1);
        comm.exchange(
            {{arena->buffer<int>(0, count), distance == 1 ? next : comm.rank(), 3}},
            {{arena->buffer<int>(count, count), distance == 1 ? previous : comm.rank(), 3}},
            arena->on_stream());
        arena->download(8 * count);
        EXPECT_TRUE(holds(image + count, count, distance == 1 ? previous : comm.rank())) << count;
      }
    }

    // Rank 0 has one exchange, while rank 1 matches its messages one by one. Rank 2 stays out.
    if (comm.rank() == 2) return;
    constexpr size_t kCount = 900'000;
    const auto message = [&](size_t index) { return arena->buffer<int>(index * kCount, kCount); };
    fill(image, 3 * kCount, comm.rank());
    arena->upload(12 * kCount);
    if (comm.rank() == 0) {
      comm.exchange({{message(0), 1}, {message(1), 1}}, {{message(2), 1}}, arena->on_stream());
    } else {
      comm.recv(message(0), 0, arena->on_stream());
      comm.send(message(2), 0, arena->on_stream());
      comm.recv(message(1), 0, arena->on_stream());
    }
    arena->download(12 * kCount);
    EXPECT_TRUE(holds(image, 2 * kCount, 0));
    EXPECT_TRUE(holds(image + 2 * kCount, kCount, 1, 2 * kCount));
  });
}

TEST_P(P2p, PassManyUnevenMessagesAmongAllRanks) {
  const bool slow = GetParam().calls < 10'000;
  const int ranks = slow ? 3 : GetParam().device ? 8 : 5;
  run_ranks(GetParam(), ranks, [&](Communicator& comm) {
    constexpr size_t kMax = scaled_down(1'000'000);
    const auto arena = Arena::make(GetParam(), comm, 8 * kMax * ranks + 4);
    check_messages(comm, *arena, slow ? 12 : 60, 3000);
    check_messages(comm, *arena, 6, kMax);
  });
}

TEST_P(P2p, AReceiveOfAnotherSizeIsAMismatch) {
  run_ranks(GetParam(), 2, [&](Communicator& comm) {
    const auto arena = Arena::make(GetParam(), comm, kMiB);
    expect_error(ErrorCode::mismatch, {"receive"}, [&] {
      comm.rank() == 0 ? comm.send(arena->buffer<int>(0, 20), 1, arena->on_stream())
                       : comm.recv(arena->buffer<int>(0, 10), 0, arena->on_stream());
      arena->download(16);
      comm.barrier();
    });
  });
}

TEST_P(P2p, AReceiveWithNoSendTimesOut) {
  run_ranks(GetParam(), 2, [&](Communicator& comm) {
    const auto arena = Arena::make(GetParam(), comm, kMiB);
    const Buffer buffer = arena->buffer<int>(0, 10);
    (comm.rank() == 0 ? comm.send(buffer, 1, arena->on_stream())
                      : comm.recv(buffer, 0, arena->on_stream()))
        .wait();
    EXPECT_EQ(expect_error(ErrorCode::timeout, {"a send or receive"},
                           [&] {
                             if (comm.rank() == 1)
                               comm.recv(buffer, 0, arena->on_stream({.timeout = 200ms})).wait();
                             while (true) {
                               std::this_thread::sleep_for(10ms);
                               comm.check();
                             }
                           })
                  .ranks(),
              std::vector{0});
  });
}

TEST_P(P2p, AlltoallvCountsThatDoNotPairUpAreAMismatch) {
  run_ranks(GetParam(), 2, [&](Communicator& comm) {
    const auto arena = Arena::make(GetParam(), comm, kMiB);
    const size_t expected = comm.rank() == 0 ? 4 : 0;
    expect_error(ErrorCode::mismatch, {}, [&] {
      comm.alltoallv(arena->buffer<int>(0, 8), arena->buffer<int>(8, 4 + expected), {4, 4},
                     {expected, 4}, arena->on_stream());
      arena->download(16);
      comm.barrier();
    });
  });
}

IN_EVERY_LAYOUT(P2p);

using LargeP2p = LayoutTest;

TEST_P(LargeP2p, BothSendAGibibyteFirst) {
  const TestLayout& layout = GetParam();
  run_ranks(layout, 2, [&](Communicator& comm) {
    constexpr size_t kCount = 256 * kMiB;
    std::vector<int> host(layout.device ? 0 : 2 * kCount);
    const auto arena = layout.device ? Arena::make(layout, comm, 8 * kCount) : nullptr;
    int* image = arena ? arena->image_as<int>() : host.data();
    int* data = arena ? reinterpret_cast<int*>(arena->data) : image;
    fill(image, kCount, comm.rank());
    const int peer = 1 - comm.rank();
    if (arena) arena->upload(4 * kCount);
    comm.exchange({{{data, kCount}, peer}}, {{{data + kCount, kCount}, peer}},
                  arena ? arena->on_stream() : Options{});
    if (arena) arena->download(8 * kCount);
    EXPECT_TRUE(holds(image + kCount, kCount, peer));
  });
}

INSTANTIATE_TEST_SUITE_P(Host, LargeP2p,
                         testing::Values(layout("memory_processes"), layout("network_tcp")),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Gpu, LargeP2p,
                         testing::Values(layout("peer"), layout("shared_gpu"), layout("staged")),
                         testing::PrintToStringParamName());

TEST(Host, TagsAndAnySourceMatchOutOfOrder) {
  for (const char* name : {"memory_processes", "network_tcp"}) {
    run_ranks(layout(name), 4, [](Communicator& comm) {
      // More small messages than a receiver holds, and some large ones.
      constexpr int kTags = 120;
      const auto count_of = [](int tag) { return tag % 10 == 0 ? 50'000UL : 1000UL + tag; };
      std::vector<std::vector<int>> buffers;
      std::vector<Work> sends;
      for (int tag = 0; tag < kTags && comm.rank() > 0; ++tag) {
        auto& buffer = buffers.emplace_back(count_of(tag));
        fill(buffer.data(), buffer.size(), comm.rank() + tag);
        sends.push_back(comm.send(buffer, 0, {.async = true, .tag = tag}));
      }
      for (int tag = kTags - 1; tag >= 0 && comm.rank() == 0; --tag) {
        std::vector<int> buffer(count_of(tag));
        int senders = 0;
        for (int i = 0; i < 3; ++i) {
          const int source = comm.recv(buffer, any_source, {.tag = tag}).source();
          senders |= 1 << source;
          EXPECT_TRUE(holds(buffer.data(), buffer.size(), source + tag));
        }
        EXPECT_EQ(senders, 0b1110);
      }
      for (const Work& send : sends) send.wait();
    });
  }
}

TEST(Host, OneThreadSendsWhileAnotherReceives) {
  run_ranks(layout("memory_processes"), 2, [](Communicator& comm) {
    in_threads(3, [&](int role) {
      std::vector<int> buffer(30'000);
      for (int i = 0; i < 200; ++i) {
        if (role == 0) fill(buffer.data(), buffer.size(), comm.rank() + i);
        role == 0   ? comm.send(buffer, 1 - comm.rank())
        : role == 1 ? comm.recv(buffer, 1 - comm.rank())
                    : comm.barrier();
        EXPECT_TRUE(role != 1 || holds(buffer.data(), buffer.size(), 1 - comm.rank() + i));
      }
    });
  });
}

}  // namespace
}  // namespace tutti::test
