// Background calls, the order of calls, and the user's own reduction.

#include <future>
#include <thread>

#include "tests/support/checks.h"

namespace tutti::test {
namespace {

using Background = testing::TestWithParam<TestLayout>;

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

INSTANTIATE_TEST_SUITE_P(Host, Background, testing::ValuesIn(host_layouts()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace tutti::test
