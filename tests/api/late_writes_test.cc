// Once a call has thrown, nothing writes to its buffers.

#include <unistd.h>

#include <csignal>
#include <numeric>

#include "core/clock.h"
#include "core/types.h"
#include "tests/support/scenario.h"

namespace tutti::test {
namespace {

constexpr int kRestored = -77;

// A race on purpose.
__attribute__((no_sanitize("thread"))) int peek(const volatile int& value) { return value; }

// With the output at the region's start, and in the middle of pages that hold other data too.
TEST(LateWrites, ARankThatResumesInAnAllreduceHarmsNobody) {
  for (const size_t margin : {0, 301}) {
    run_ranks(layout("memory_processes"), 3, [&](Communicator& comm) {
      constexpr size_t kCount = 12 * kMiB + 5;
      const size_t first = margin * (comm.rank() + 1);
      const RegisteredMemory memory = comm.allocate((kCount + 2 * first) * sizeof(int));
      auto* data = static_cast<int*>(memory.data());
      std::fill_n(data, kCount + 2 * first, kRestored);
      pid_t victim = getpid();
      comm.broadcast(victim, 2);

      std::atomic<bool> is_over{false};
      const std::jthread stopper([&] {
        // As soon as the call has begun on this rank's third.
        while (comm.rank() == 2 && !is_over && peek(data[first + kCount / 3 * 2 + 4096]) != 3) {
        }
        if (comm.rank() == 2) kill(victim, SIGSTOP);
      });
      expect_error(ErrorCode::timeout, {"rank 2"}, [&] {
        while (true) {
          std::fill_n(data + first, kCount, 1);
          comm.allreduce({data + first, kCount}, {.timeout = 2s});
        }
      });
      is_over = true;
      if (comm.rank() == 2) return;
      std::fill_n(data + first, kCount, kRestored);
      comm = comm.shrink();
      if (comm.rank() == 0) kill(victim, SIGCONT);
      std::this_thread::sleep_for(500ms);
      EXPECT_EQ(std::count(data, data + kCount + 2 * first, kRestored), kCount + 2 * first);
    });
  }
}

TEST(LateWrites, RegisteredOutputsMayStartAndEndAnywhereInAPage) {
  run_ranks(layout("memory_processes"), 3, [](Communicator& comm) {
    const RegisteredMemory memory = comm.allocate(kMiB);
    auto* data = static_cast<int*>(memory.data());
    for (const int count : {1024, 4096, 4097, 9001, 100'003}) {
      for (const int first : {0, 1, 1023, 517 * comm.rank()}) {
        std::fill_n(data, kMiB / sizeof(int), kRestored);
        std::iota(data + first, data + first + count, comm.rank());
        comm.allreduce({data + first, count});
        for (int i = 0; i < count; ++i)
          ASSERT_EQ(data[first + i], 3 * i + 3) << count << ' ' << first;
        ASSERT_EQ(std::count(data, data + kMiB / sizeof(int), kRestored),
                  kMiB / sizeof(int) - count);
      }
    }
  });
}

using LatePeers = LayoutTest;

// The late rank makes its call before it can have heard of the failure, or, on the device, its
// stream reaches the call only after the failure.
TEST_P(LatePeers, FindTheBuffersOfAFailedCallClosed) {
  const TestLayout layout = as_processes(GetParam());
  for (const int late : {0, 2}) {
    run_ranks(layout, 3, [&](Communicator& comm) {
      constexpr size_t kCount = 2'000'003;
      const auto arena = Arena::make(layout, comm, 4 * kCount, Memory::allocated);
      check(comm, *arena, {.count = 5, .exact_values = true});
      pid_t victim = getpid();
      comm.broadcast(victim, late);
      std::fill_n(arena->image_as<int>(), kCount, 1);
      arena->upload(4 * kCount);
      arena->download(4);
      comm.barrier();
      if (comm.rank() == late) arena->hold_up(layout.device ? 4s : 0s);
      const auto call = [&] {
        if (comm.rank() == late && !layout.device) (void)raise(SIGSTOP);
        const Work work =
            comm.allreduce(arena->buffer<int>(0, kCount), arena->on_stream({.timeout = 500ms}));
        if (comm.rank() == late && layout.device) (void)raise(SIGSTOP);
        work.wait();
      };
      expect_error(ErrorCode::timeout, {}, call);
      if (comm.rank() == late) return;
      std::fill_n(arena->image_as<int>(), kCount, kRestored);
      arena->upload(4 * kCount);
      comm = comm.shrink();
      std::this_thread::sleep_for(layout.device ? 2500ms : 0ms);
      if (comm.rank() == 0) kill(victim, SIGCONT);
      std::this_thread::sleep_for(300ms);
      arena->download(4 * kCount);
      EXPECT_EQ(std::count(arena->image_as<int>(), arena->image_as<int>() + kCount, kRestored),
                kCount);
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Host, LatePeers, testing::Values(layout("memory")),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Gpu, LatePeers,
                         testing::Values(layout("peer_processes"), layout("shared_gpu")),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace tutti::test
