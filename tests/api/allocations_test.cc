// The hot path allocates nothing, on any thread. This file replaces `new` for the whole test
// program, to count.

#include <sys/prctl.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "collective/progress.h"
#include "core/test_hooks.h"
#include "core/types.h"
#include "tests/support/arena.h"

namespace {
std::atomic<size_t> allocations = 0;
}

#ifndef TUTTI_SANITIZED
namespace {

// The monitor allocates at its own pace, and is on no call's path.
bool is_monitor_thread() {
  thread_local std::array<char, 16> name{};
  if (name[0] == '\0') prctl(PR_GET_NAME, name.data());
  return std::string_view(name.data()) == "tutti-monitor";
}

}  // namespace

// Out of line, or the compiler sees `new` paired with `free`.
[[gnu::noinline]] void* operator new(size_t bytes) {
  if (!is_monitor_thread()) allocations.fetch_add(1, std::memory_order_relaxed);
  if (void* memory = std::malloc(std::max<size_t>(bytes, 1))) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept {
  std::free(memory);
}
#endif

namespace tutti::test {
namespace {

using HotPath = LayoutTest;

TEST_P(HotPath, AllocatesNothingOnceWarm) {
  if (GetParam().device && is_emulated()) GTEST_SKIP() << "the emulator itself allocates";
  if (kSanitized) GTEST_SKIP() << "the sanitizers have a `new` of their own";
  // On a busy machine a round may take so long that an idle thread would end, and start again.
  const auto keep_threads = [](int) { test_hooks.thresholds.max_idle = kMaxTimeout; };
  const auto body = [&](Communicator& comm) {
    const auto arena = Arena::make(GetParam(), comm, 8 * kMiB);
    const Options options = arena->on_stream();
    const auto calls = [&] {
      for (const size_t count : {3, 600'000}) {
        const Buffer all = arena->buffer<int>(0, count);
        const Buffer part = arena->buffer<int>(comm.rank() * count / 3, count / 3);
        comm.allreduce(all, options);
        comm.broadcast(all, 1, options);
        comm.reduce_scatter(all, part, options);
        comm.allgather(part, all, options);
        comm.alltoall(all, all, options);
        comm.allreduce(all, arena->on_stream({.async = true})).wait();
      }
    };
    // The best of a few rounds, since queues grow at first. The barriers keep out ranks that are
    // threads of this process.
    size_t fewest = SIZE_MAX;
    for (int round = 0; round < 4; ++round) {
      comm.barrier();
      const size_t before = allocations;
      calls();
      fewest = std::min(fewest, allocations - before);
      comm.barrier();
    }
    EXPECT_EQ(fewest, 0);
  };
  run_ranks(GetParam(), 3, body, keep_threads);
}

IN_EVERY_LAYOUT(HotPath);

// As the stages between hosts are queued for device buffers.
TEST(ProgressThread, KeepsTeamsWithoutAllocating) {
  if (kSanitized) GTEST_SKIP() << "the sanitizers have a `new` of their own";
  struct Adder final : HostRoute {
    void run(const Call& /*call*/, const Plan& plan) override {
      total += plan.team.ranks[1] + (plan.bounds != nullptr ? plan.bounds[2] : 0);
    }
    size_t total = 0;
  } adder;
  Progress progress(std::make_shared<Health>(0, Membership::whole_job(3), 60s, false), nullptr);
  std::array team{0, 0};
  const std::array<size_t, 3> bounds{0, 4, 1000};
  Plan plan{{.ranks = 2}};
  plan.team = {team, 0};
  progress.submit(adder, {}, plan);
  const size_t before = allocations;
  plan.bounds = bounds.data();
  for (team[1] = 1; team[1] <= 100; ++team[1]) progress.submit(adder, {}, plan);
  EXPECT_EQ(allocations, before);
  progress.drain();
  EXPECT_EQ(adder.total, 100 * 1000 + 5050);
}

}  // namespace
}  // namespace tutti::test
