// What the library takes from its process, and what it does when there is no more.

#include <fcntl.h>
#include <sys/resource.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "core/types.h"
#include "tests/support/checks.h"

namespace tutti::test {
namespace {

// Counts only tutti's mappings: those of malloc come and go, and hold freed memory.
size_t count_shared_mappings() {
  std::ifstream maps("/proc/self/maps");
  size_t count = 0;
  for (std::string line; std::getline(maps, line);)
    count += line.find("memfd:tutti") != std::string::npos ? 1 : 0;
  return count;
}

size_t virtual_bytes() {
  size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  return pages * getpagesize();
}

TEST(Resources, AThousandConnectsLeaveNothing) {
  const TemporaryDirectory directory;
  const int connects = scaled_down(1000);
  in_processes(2, [&](int rank) {
    const auto cycle = [&](int i) {
      Communicator comm = Communicator::connect(
          rank, 2, directory.url(), {.timeout = 60s, .transport = i % 4 == 0 ? "tcp" : "auto"});
      std::vector<int> values(100);
      std::vector<int> theirs(100);
      comm.allreduce(values, {.async = true});
      comm.barrier();
      comm.exchange({{values, 1 - rank}}, {{theirs, 1 - rank}});
      expect_working(i % 10 == 0 ? comm.shrink() : comm.split(0));
    };
    const auto held = [] {
      // A thread that has been joined is listed a little longer.
      std::this_thread::sleep_for(50ms);
      return std::array{count_entries("/proc/self/fd"), count_entries("/proc/self/task"),
                        count_shared_mappings()};
    };
    for (int i = 0; i < 10; ++i) cycle(i);
    const auto before = held();
    const size_t bytes = virtual_bytes();
    for (int i = 0; i < connects; ++i) cycle(i);
    EXPECT_EQ(held(), before);
    if (!kSanitized) {
      EXPECT_LT(virtual_bytes(), bytes + 256 * kMiB);
    }
  });
}

TEST(Resources, TheMonitorsLinksGrowWithTheLogarithm) {
  run_ranks(layout("memory_processes"), 32,
            [before = count_entries("/proc/self/fd")](Communicator& comm) {
              std::this_thread::sleep_for(200ms);
              // Beside the links, a few that do not grow, such as the listener for tutti-status.
              EXPECT_LE(count_entries("/proc/self/fd"), before + 2 * 5 + 4);
              comm.barrier();
            });
}

// Runs `cycle` often, and expects the later runs to leave nothing more behind.
void expect_level(Communicator& comm, int cycles, const std::function<void()>& cycle) {
  const auto held_after_all = [&](size_t expected_descriptors) {
    for (int i = 0; i < cycles; ++i) cycle();
    comm.barrier();
    std::this_thread::sleep_for(300ms);
    // Handshakes may still be under way.
    for (int i = 0; i < 200 && count_entries("/proc/self/fd") > expected_descriptors; ++i)
      std::this_thread::sleep_for(50ms);
    const std::array held{count_entries("/proc/self/fd"), count_shared_mappings(), heap_bytes()};
    comm.barrier();
    return held;
  };
  const auto before = held_after_all(SIZE_MAX);
  const auto after = held_after_all(before[0]);
  EXPECT_LE(after[0], before[0]);
  EXPECT_LE(after[1], before[1]);
  EXPECT_LE(after[2], before[2] + kMiB);
}

TEST(Resources, GroupsWithUnansweredMessagesLeaveNothing) {
  for (const char* name : {"memory_processes", "network_tcp"}) {
    run_ranks(as_processes(layout(name)), 2, [](Communicator& comm) {
      expect_level(comm, scaled_down(100), [&] {
        int value = 0;
        Communicator group = comm.split(0);
        if (comm.rank() == 0) group.send(value, 1, {.async = true});
        comm.barrier();
        group.abort();
      });
    });
  }
}

TEST(Resources, ManyRecoveriesLeaveNothing) {
  run_ranks(layout("memory_processes"), 3, [](Communicator& comm) {
    expect_level(comm, scaled_down(1000), [&] {
      comm = comm.shrink();
      EXPECT_EQ(comm.size(), 3);
    });
  });
}

TEST(Resources, NothingPilesUpForAStoppedRank) {
  run_ranks(layout("memory_processes"), 3, [](Communicator& world) {
    Communicator pair = world.split(world.rank() / 2);
    pid_t stopped = getpid();
    world.broadcast(stopped, 2);
    if (world.rank() == 2) (void)raise(SIGSTOP);
    if (world.rank() < 2) expect_level(pair, scaled_down(4000), [&] { pair.split(0).barrier(); });
    if (world.rank() == 0) kill(stopped, SIGCONT);
    expect_working(std::move(world));
  });
}

// Give more than any stack that glibc has kept from an earlier test's threads.
void set_stack_of_new_threads(size_t bytes) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, bytes);
  pthread_setattr_default_np(&attributes);
  pthread_attr_destroy(&attributes);
}

// Lowers a limit on rank 1 alone.
void expect_limit_named(int resource, const std::function<rlim_t()>& limit,
                        const std::string& words, const std::function<void(Communicator&)>& call) {
  run_ranks(layout("memory_processes"), 3, [&](Communicator& comm) {
    std::this_thread::sleep_for(100ms);  // Until the monitors have connected.
    rlimit old{};
    getrlimit(static_cast<decltype(RLIMIT_AS)>(resource), &old);
    const rlimit low{limit(), old.rlim_max};
    if (comm.rank() == 1) setrlimit(static_cast<decltype(RLIMIT_AS)>(resource), &low);
    const Error error = expect_error(ErrorCode::system, {words}, [&] {
      call(comm);
      comm.barrier();
    });
    setrlimit(static_cast<decltype(RLIMIT_AS)>(resource), &old);
    if (comm.rank() != 1) {
      EXPECT_EQ(error.ranks(), std::vector{1});
    }
  });
}

TEST(Resources, RunningOutOfDescriptorsNamesTheLimit) {
  if (kSanitized) GTEST_SKIP() << "the sanitizers need descriptors of their own";
  expect_limit_named(
      RLIMIT_NOFILE, [] { return 3; }, "ulimit -n, which is 3",
      [](Communicator& comm) { comm.split(0).barrier(); });
}

TEST(Resources, RunningOutOfMappingsOrThreadsNamesTheLimits) {
  if (kSanitized) GTEST_SKIP() << "the sanitizers need address space of their own";
  const auto little_more = [] { return virtual_bytes() + kMiB; };
  expect_limit_named(RLIMIT_AS, little_more, "vm.max_map_count",
                     [](Communicator& comm) { comm.split(0).barrier(); });
  expect_limit_named(RLIMIT_AS, little_more, "cannot start a thread", [](Communicator& comm) {
    set_stack_of_new_threads(256 * kMiB);
    comm.barrier({.async = true});
  });
}

TEST(Resources, ACallbackThatGetsNoThreadFailsTheCommunicator) {
  if (kSanitized) GTEST_SKIP() << "the sanitizers need address space of their own";
  run_ranks(layout("memory_processes"), 2, [](Communicator& comm) {
    int never_sent = 0;
    int go = 0;
    const Work work = comm.recv(never_sent, 1 - comm.rank(), {.async = true, .timeout = 20s});
    comm.rank() == 0 ? comm.recv(go, 1, {.tag = 1}) : comm.send(go, 0, {.async = true, .tag = 1});
    if (comm.rank() == 0) {
      set_stack_of_new_threads(size_t{1} << 60);
      expect_error(ErrorCode::system, {"cannot start a thread"},
                   [&] { work.then([](const Error*) {}); });
    }
    expect_error(ErrorCode::system, {"cannot start a thread"}, [&] { work.wait(); });
  });
}

}  // namespace
}  // namespace tutti::test
