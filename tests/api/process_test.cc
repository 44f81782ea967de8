// The library at every stage of a process: exit, signals, closed streams, low limits, and no root.

#include <fcntl.h>
#include <openssl/crypto.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <numeric>

#include <nlohmann/json.hpp>

#include "core/clock.h"
#include "core/wait_hook.h"
#include "tests/support/ranks.h"
#include "transport/sockets/descriptor.h"

namespace tutti::test {
namespace {

void exit_now() {
  std::exit(testing::Test::HasFailure() ? 1 : 0);  // NOLINT(concurrency-mt-unsafe)
}

void set_limit(int resource, rlim_t value) {
  const rlimit limit{value, value};
  ASSERT_EQ(setrlimit(static_cast<decltype(RLIMIT_AS)>(resource), &limit), 0);
}

// Counts this thread once it waits in a call.
class FirstWaitCounter final : private WaitHook {
 public:
  explicit FirstWaitCounter(std::atomic<int>& count) : count_(count) {}

 private:
  void on_wait() override { count_ += std::exchange(is_first_, false) ? 1 : 0; }

  std::atomic<int>& count_;
  bool is_first_ = true;
};

// A static whose destructor runs `action`.
struct AtDestruction {
  std::function<void()> action;
  ~AtDestruction() {
    action();
    if (testing::Test::HasFailure()) _exit(1);
  }
};

const std::array<TestLayout, 2> kExitLayouts{
    TestLayout{"memory", true},
    TestLayout{"tls", true, false, {.transport = "tcp", .secret = "ours", .tls = true}}};

TEST(Exit, AGlobalCommunicatorFinishesItsCalls) {
  for (int job = 0; job < 10; ++job) {
    const TemporaryDirectory directory;
    in_processes(4, [&](int rank) {
      static std::vector<int> data(300'001, rank);
      static const AtDestruction check{[] { EXPECT_EQ(data.back(), 6); }};
      static Communicator comm =
          Communicator::connect(rank, 4, directory.url(), kExitLayouts[job % 2].config);
      if (job < 2 && rank == 3) std::this_thread::sleep_for(1500ms);
      comm.allreduce(data, {.async = true});
      exit_now();
    });
  }
}

// The buffers' owner is constructed after all of the library's statics, so exit() destroys it
// first, while the peer is sending.
TEST(Exit, CallsInFlightLeaveDestroyedBuffersAlone) {
  for (const TestLayout& layout : kExitLayouts) {
    run_ranks(layout, 2, [](Communicator& comm) {
      constexpr size_t kBytes = 1 << 20;
      std::array<int, 1> pid{getpid()};
      comm.broadcast(pid, 0, {.async = true}).wait();
      auto* data = static_cast<std::byte*>(
          mmap(nullptr, 2 * kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
      if (comm.rank() == 1) {
        std::this_thread::sleep_for(1800ms);
        const Work sent = comm.send({data, kBytes}, 0, {.async = true});
        EXPECT_EQ(expect_error(ErrorCode::peer_lost, {},
                               [&] {
                                 comm.allreduce({data + kBytes, kBytes});
                               })
                      .ranks(),
                  std::vector{0});
        return;
      }
      static const AtDestruction owner{[data] {
        munmap(data, 2 * kBytes);
        std::this_thread::sleep_for(1500ms);
      }};
      comm.recv({data, kBytes}, 1, {.async = true});
      comm.allreduce({data + kBytes, kBytes}, {.async = true});
      exit_now();
    });
  }
}

TEST(Exit, ACallThatHasJustBeenQueuedStillRuns) {
  for (const bool sends : {false, true}) {
    run_ranks(kExitLayouts[0], 2, [&](Communicator& comm) {
      static std::vector<int> data(100'001, comm.rank() + 1);
      // Long enough for the idle threads to end, which ThreadSanitizer reports unless they detach.
      static const AtDestruction end{[] { std::this_thread::sleep_for(1200ms); }};
      if (comm.rank() == 1) {
        sends ? comm.send(data, 0, {.async = true}) : comm.broadcast(data, 1, {.async = true});
        exit_now();
      }
      sends ? comm.recv(data, 1) : comm.broadcast(data, 1);
      EXPECT_EQ(data.back(), 2);
    });
  }
}

// As a watchdog of the program's would.
TEST(Exit, MayComeFromAnotherThreadWhileAGlobalCommunicatorWaits) {
  for (int kind = 0; kind < 4; ++kind) {
    const TemporaryDirectory directory;
    in_processes(2, [&](int rank) {
      static const AtDestruction slow{[] { std::this_thread::sleep_for(200ms); }};
      static Communicator comm =
          Communicator::connect(rank, 2, directory.url(), kExitLayouts[kind % 2].config);
      pid_t waiting = getpid();
      comm.broadcast(waiting, 0);
      while (rank == 1 && kill(waiting, 0) == 0) std::this_thread::sleep_for(10ms);
      if (rank == 1) return;
      std::thread([] {
        std::this_thread::sleep_for(300ms);
        try {
          comm.check();
        } catch (const Error&) {  // The shrink has failed it.
        }
        exit_now();
      }).detach();
      if (kind == 0) comm.recv(waiting, 1);
      if (kind == 1) comm.barrier();
      if (kind == 2) comm.subgroup({0, 1});
      if (kind == 3) comm.shrink();
      ADD_FAILURE() << "the call has returned";
    });
  }
}

// The other threads are still on their way out of a receive, or queue for a collective's turn.
TEST(Exit, MayFollowAFailureThatOtherThreadsHaveMet) {
  for (int job = 0; job < (kSanitized ? 4 : 20); ++job) {
    const TemporaryDirectory directory;
    in_processes(2, [&](int rank) {
      overwrite_freed_memory();
      static const AtDestruction slow{[] { std::this_thread::sleep_for(20ms); }};
      static Communicator comm = Communicator::connect(rank, 2, directory.url());
      int value = 0;
      if (rank == 1)
        return void(expect_error(ErrorCode::aborted, {}, [&] { comm.recv(value, 0); }));
      static std::atomic<int> waiting = 0;
      const int threads = job % 2 == 0 ? 1 : 3;
      for (int thread = 0; thread < threads; ++thread) {
        std::thread([threads] {
          const FirstWaitCounter counter(waiting);
          int never_sent = 0;
          give_way_to_other_threads();
          EXPECT_THROW(threads == 1 ? comm.recv(never_sent, 1) : comm.barrier(), Error);
          pause();
        }).detach();
      }
      while (waiting < threads) std::this_thread::sleep_for(1ms);
      comm.abort();
      EXPECT_THROW(threads == 1 ? comm.recv(value, 1) : comm.barrier(), Error);
      exit_now();
    });
  }
}

TEST(Exit, WaitsForNoCallbackOfAGlobalCommunicatorThatIsInUse) {
  const TemporaryDirectory directory;
  in_processes(2, [&](int rank) {
    static Communicator comm = Communicator::connect(rank, 2, directory.url(), {.timeout = 1h});
    static std::array<int, 2> never_sent{};
    if (rank == 1)
      return void(expect_error(ErrorCode::peer_lost, {}, [] { comm.recv(never_sent, 0); }));
    comm.recv(never_sent[0], 1, {.async = true}).then([](const Error*) {});
    static std::atomic<int> waiting = 0;
    std::thread([] {
      const FirstWaitCounter counter(waiting);
      comm.recv(never_sent[1], 1);
    }).detach();
    while (waiting == 0) std::this_thread::sleep_for(1ms);
    exit_now();
  });
}

TEST(Exit, HandlersAndDestructorsMayConnectAndCall) {
  for (const TestLayout& layout : kExitLayouts) {
    const TemporaryDirectory directory;
    in_processes(3, [&](int rank) {
      static std::optional<Communicator> comm;
      // Constructed before the library's statics, and so destroyed after them.
      static const AtDestruction last{[&] {
        std::array out{rank};
        std::array in{-1};
        comm->exchange({{out, (rank + 1) % 3}}, {{in, (rank + 2) % 3}}, {.async = true}).wait();
        EXPECT_EQ(in[0], (rank + 2) % 3);
        expect_working(comm->split(0));
        expect_working(Communicator::connect(rank, 3, directory.url(), layout.config));
      }};
      comm = Communicator::connect(rank, 3, directory.url(), layout.config);
      std::array token{0};
      std::array back{0};
      comm->exchange({{token, rank}}, {{back, rank}});
      comm->barrier({.async = true});
      exit_now();
    });
  }
}

// As in a program that had started OpenSSL before it loaded tutti.
TEST(Exit, OpenSslsCleanUpUnderOurThreadsIsHarmless) {
  for (int job = 0; job < 5; ++job) {
    run_ranks(kExitLayouts[1], 3, [](Communicator& comm) {
      static std::vector<int> data(1 << 20);
      comm.barrier();
      EXPECT_THROW(
          {
            for (int call = 0; call < 20; ++call) comm.allreduce(data, {.async = true});
            std::this_thread::sleep_for(100ms);
            OPENSSL_cleanup();
            while (true) comm.allreduce(data);
          },
          Error);
    });
  }
}

TEST(Process, SignalsAreLeftToTheProgram) {
  const TemporaryDirectory directory;
  TestLayout layout = kExitLayouts[1];
  layout.config.trace = directory.path();
  run_ranks(layout, 2, [](Communicator& comm) {
    // Starts every kind of thread.
    std::array value{1};
    const Work received = comm.recv(value, 1 - comm.rank(), {.async = true});
    comm.barrier({.async = true}).then([](const Error*) {});
    sigset_t term;
    sigemptyset(&term);
    sigaddset(&term, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &term, nullptr);
    kill(getpid(), SIGTERM);
    std::this_thread::sleep_for(100ms);
    int got = 0;
    sigwait(&term, &got);
    EXPECT_EQ(got, SIGTERM);
    const std::array own{2};
    comm.send(own, 1 - comm.rank());
    received.wait();
  });
}

TEST(Process, UcxKeepsNoSignalHandler) {
  SKIP_WITHOUT(layout("network_ucx"));
  const auto handlers = [] {
    std::vector<sighandler_t> all;
    for (const int signal : {SIGHUP, SIGILL, SIGBUS, SIGFPE, SIGSEGV}) {
      struct sigaction action {};
      sigaction(signal, nullptr, &action);
      all.push_back(action.sa_handler);
    }
    return all;
  };
  run_ranks(layout("network_ucx"), 2, [&, before = handlers()](Communicator& comm) {
    expect_working(std::move(comm));
    EXPECT_EQ(handlers(), before);
  });
}

TEST(Process, ClosedStandardStreamsStayClosed) {
  for (const TestLayout& layout : kExitLayouts) {
    run_ranks(
        layout, 3,
        [](Communicator& comm) {
          const RegisteredMemory memory = comm.allocate(100);
          std::array out{comm.rank()};
          std::array in{-1};
          comm.exchange({{out, (comm.rank() + 1) % 3}}, {{in, (comm.rank() + 2) % 3}});
          for (const int number : {0, 1, 2}) EXPECT_LT(write(number, "printed", 7), 0);
          expect_working(comm.split(0));
        },
        [](int) {
          for (const int number : {0, 1, 2}) close(number);
        });
  }
}

// Sockets that other code opens, such as UCX or the resolver, do not go through `Descriptor`.
TEST(Process, NoLibraryGetsAClosedStandardStream) {
  in_child([] {
    close(STDIN_FILENO);
    const Communicator comm = Communicator::from_environment();
    EXPECT_GT(socket(AF_UNIX, SOCK_STREAM, 0), STDERR_FILENO);
  });
}

// As when another thread reads a file, which has the free number for a moment.
TEST(Process, ADescriptorAvoidsAStandardStreamThatClosesMeanwhile) {
  for (const auto& make : {Descriptor::open, Descriptor::unshared}) {
    in_child([&] {
      const Descriptor made = make([] {
        close(STDIN_FILENO);
        return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
      });
      EXPECT_GT(made.get(), STDERR_FILENO);
      EXPECT_EQ(fcntl(made.get(), F_GETFD), FD_CLOEXEC);
      EXPECT_LT(write(STDIN_FILENO, "printed", 7), 0);
      EXPECT_EQ(errno, EBADF);
    });
  }
}

TEST(Process, ALogToAClosedPipeKillsNobody) {
  run_ranks(
      {"logged", true, false, {.log = "info"}}, 2,
      [](Communicator& comm) { expect_working(std::move(comm)); },
      [](int) {
        std::array<int, 2> ends{};
        ASSERT_EQ(pipe(ends.data()), 0);
        close(ends[0]);
        dup2(ends[1], STDERR_FILENO);
      });
}

TEST(Process, ALimitOnFileSizeIsNamed) {
  const TemporaryDirectory directory;
  in_processes(2, [&](int rank) {
    set_limit(RLIMIT_FSIZE, 1 << 20);
    expect_error(ErrorCode::system, {"shared memory", "ulimit -f, which is 1024"},
                 [&] { Communicator::connect(rank, 2, directory.url()); });
  });
  in_child([&] {
    set_limit(RLIMIT_FSIZE, 0);
    expect_error(ErrorCode::system, {"cannot write", "ulimit -f"},
                 [&] { Communicator::connect(0, 2, directory.url()); });
  });
}

TEST(Process, AFullDiskLeavesAWholeTrace) {
  const TemporaryDirectory directory;
  const std::string path = directory.path() / "trace.json";
  in_child([&] {
    set_limit(RLIMIT_FSIZE, 100'000);
    Communicator comm = Communicator::from_environment({.log = "off", .trace = path});
    comm.barrier();
    std::this_thread::sleep_for(300ms);
    for (int i = 0; i < 5000; ++i) comm.barrier();
  });
  EXPECT_GE(nlohmann::json::parse(std::ifstream(path)).size(), 4);
}

// The kernel lets each user but root have only `ulimit -n` descriptors in flight at once.
TEST(Process, ManyRanksOfAnOrdinaryUserShareMemory) {
  constexpr int kRanks = kSanitized ? 12 : 48;
  const TemporaryDirectory directory;
  std::filesystem::permissions(directory.path(), std::filesystem::perms::all);
  in_processes(kRanks, [&](int rank) {
    set_limit(RLIMIT_NOFILE, 256);
    ASSERT_TRUE(getuid() != 0 || (setgid(65534) == 0 && setuid(65534) == 0));
    Communicator comm = Communicator::connect(rank, kRanks, directory.url(), {.timeout = 100s});
    const RegisteredMemory memory = comm.allocate(40'000);
    auto* values = static_cast<int*>(memory.data());
    std::iota(values, values + 10'000, rank);
    comm.allreduce(memory.as<int>());
    EXPECT_EQ(values[9999], 9999 * kRanks + kRanks * (kRanks - 1) / 2);

    std::vector<int> got(kRanks);
    std::vector<Send> sends;
    std::vector<Receive> receives;
    for (int peer = 0; peer < kRanks; ++peer) {
      sends.push_back({rank, peer});
      receives.push_back({got[peer], peer});
    }
    comm.exchange(sends, receives);
    for (int peer = 0; peer < kRanks; ++peer) ASSERT_EQ(got[peer], peer);
  });
}

TEST(Process, QueuedBatchesLeaveNoCopies) {
  if (kSanitized) GTEST_SKIP() << "the sanitizers have a heap of their own";
  in_child([] {
    Communicator comm = Communicator::from_environment();
    std::vector<int> values(20'000);
    const std::vector<Buffer> buffers(values.begin(), values.end());
    size_t early = 0;
    for (int call = 0; call < 300; ++call) {
      comm.allreduce_batch(buffers, {.async = true}).wait();
      if (call == 3) early = heap_bytes();
    }
    EXPECT_LT(heap_bytes(), early + (1 << 20));
  });
}

}  // namespace
}  // namespace tutti::test
