// Background calls, the order of calls, and the user's own reduction.

#include <future>
#include <thread>

#include "tests/support/checks.h"

namespace tutti::test {
namespace {

using Background = LayoutTest;

TEST_P(Background, CallsReturnAtOnceAndKeepTheirOrder) {
  run_ranks(GetParam(), 3, [](Communicator& comm) {
    std::vector<uint64_t> value(1000, comm.rank());
    std::array go{0};
    std::promise<bool> called;
    // Rank 0 queues its call before the others may make theirs.
    if (comm.rank() > 0) comm.recv(go, 0);
    const Work first = comm.allreduce(value, {.async = true});
    first.then([&](const Error* error) { called.set_value(error == nullptr); });
    if (comm.rank() == 0) {
      EXPECT_FALSE(first.test());
      comm.exchange({{go, 1}, {go, 2}}, {});
    }
    // More calls than the queue holds, from one thread after another. Some of the calls block.
    uint64_t expected = 3;
    for (int thread = 0; thread < 4; ++thread) {
      std::jthread([&] {
        for (int i = 0; i < 300; ++i, expected *= 3) comm.allreduce(value, {.async = i != 290});
      }).join();
    }
    comm.barrier();
    EXPECT_TRUE(first.test());
    EXPECT_TRUE(called.get_future().get());
    EXPECT_EQ(value, std::vector(1000, expected));
  });
}

TEST_P(Background, WorkOutlivesItsCommunicatorAndReportsAFailure) {
  run_ranks(GetParam(), 2, [](Communicator& world) {
    std::vector value(100'000, world.rank() + 1);
    const Work done = world.split(0).allreduce(value, {.async = true});
    done.wait();
    EXPECT_EQ(value, std::vector(100'000, 3));

    std::promise<ErrorCode> code;
    const Work failing = world.allreduce({value.data(), 5 + world.rank()}, {.async = true});
    failing.then([&](const Error* error) {
      code.set_value(error != nullptr ? error->code() : ErrorCode::system);
    });
    expect_error(ErrorCode::mismatch, {"count"}, [&] { failing.wait(); });
    EXPECT_EQ(code.get_future().get(), ErrorCode::mismatch);
  });
}

// Appending digits is neither commutative nor associative, so only the order of ranks is right.
TEST_P(Background, TheUsersFunctionIsAppliedInRankOrder) {
  run_ranks(GetParam(), 5, [](Communicator& comm) {
    const ReduceFunction append = [](void* total, const void* next, size_t count) {
      for (size_t i = 0; i < count; ++i)
        static_cast<int*>(total)[i] =
            static_cast<int*>(total)[i] * 10 + static_cast<const int*>(next)[i];
    };
    const auto digit = [](int rank, size_t i) { return static_cast<int>((rank + i) % 9) + 1; };
    for (const size_t count : {5, 500'000}) {
      std::vector<int> in(count);
      std::vector<int> expected(count);
      for (size_t i = 0; i < count; ++i) {
        in[i] = digit(comm.rank(), i);
        for (int rank = 0; rank < 5; ++rank) expected[i] = expected[i] * 10 + digit(rank, i);
      }
      std::vector<int> shard(count / 5);
      comm.reduce_scatter(in, shard, {.function = append});
      EXPECT_TRUE(std::equal(shard.begin(), shard.end(), &expected[comm.rank() * shard.size()]));
      const Work work = comm.allreduce(in, {.async = true, .function = append});
      work.wait();
      EXPECT_TRUE(in == expected);
    }
  });
}

TEST_P(Background, TheDestructorFinishesCallsThatCallbacksQueue) {
  run_ranks(GetParam(), 3, [](Communicator& parent) {
    overwrite_freed_memory();
    std::array<std::vector<int>, 2> data{std::vector(101, 1), std::vector(203, parent.rank())};
    Work chained;
    {
      Communicator comm = parent.split(0);
      const auto chain = [&](const Error*) {
        std::this_thread::sleep_for(50ms * (1 + parent.rank()));
        chained = comm.allreduce_batch({data[0], data[1]}, {.async = true});
      };
      if (comm.rank() > 0) parent.barrier();
      comm.allreduce(data[0], {.async = true}).then(chain);
      if (comm.rank() == 0) parent.barrier();
    }
    EXPECT_TRUE(chained.test());
    EXPECT_EQ(data[0], std::vector(101, 9));
    EXPECT_EQ(data[1], std::vector(203, 3));
  });
}

TEST_P(Background, TheDestructorCancelsADeferredReceiveWhileACallbackIsInACall) {
  run_ranks(GetParam(), 2, [](Communicator& parent) {
    std::array<int, 3> values{0, 40 + parent.rank(), 0};
    bool was_cancelled = false;
    std::promise<void> entered;
    if (parent.rank() == 1) {
      Communicator comm = parent.split(0);
      parent.barrier();
      comm.send(values[0], 0);
      parent.barrier();
      std::this_thread::sleep_for(200ms);
      comm.send(values[1], 0);
      parent.barrier();
      return;
    }
    {
      Communicator comm = parent.split(0);
      comm.recv(values[2], 1, {.async = true, .tag = 9, .defer_timeout = true})
          .then([&](const Error* error) { was_cancelled = error != nullptr; });
      comm.recv(values[0], 1, {.async = true}).then([&](const Error*) {
        entered.set_value();
        comm.recv(values[1], 1);
      });
      parent.barrier();
      entered.get_future().wait();
      parent.barrier();
    }
    EXPECT_TRUE(was_cancelled);
    EXPECT_EQ(values[1], 41);
    parent.barrier();
  });
}

INSTANTIATE_TEST_SUITE_P(Host, Background, testing::ValuesIn(host_layouts()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace tutti::test
