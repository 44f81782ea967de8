// Calls over UCX, on each of its back ends.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <numeric>
#include <random>

#include "core/error.h"
#include "core/test_hooks.h"
#include "core/types.h"
#include "tests/support/checks.h"
#include "tests/support/network.h"
#include "transport/shm/segment.h"

namespace tutti::test {
namespace {

using OverUcx = LayoutTest;

constexpr int kUntouched = -77;
constexpr size_t kPosted = 400'003;  // Elements that make several pieces.

std::vector<int> numbers_from(int first, size_t count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

bool is_untouched(const std::vector<int>& buffer) {
  return std::all_of(buffer.begin(), buffer.end(), [](int value) { return value == kUntouched; });
}

pid_t pid_of(Communicator& comm, int rank) {
  pid_t pid = getpid();
  comm.broadcast(pid, rank);
  comm.barrier();
  return pid;
}

void wait_until_stopped(pid_t pid) {
  for (std::string line; line.find(") T ") == std::string::npos; std::this_thread::sleep_for(5ms)) {
    std::ifstream stat(fmt::format("/proc/{}/stat", pid));
    std::getline(stat, line);
  }
}

TEST_P(OverUcx, LargeCallsMatchTheReference) {
  run_ranks(GetParam(), 3, [&](Communicator& comm) {
    const auto arena = Arena::make(GetParam(), comm, 12 * kMiB, Memory::allocated);
    for (const Form form : kForms) {
      const bool is_whole = form <= Form::reduce;
      ASSERT_TRUE(check(comm, *arena,
                        {.form = form,
                         .type = DataType::i32,
                         .count = is_whole ? 2 * kPosted : kPosted / 2,
                         .root = 1,
                         .in_place = form == Form::allreduce || form == Form::alltoall,
                         .misaligned = true}));
    }
    check_messages(comm, *arena, 2, 100'000);
  });
}

// Where a receiver's scratch is a ring, and a reduction has several posted operands.
TEST_P(OverUcx, TinyPiecesMatchTheReference) {
  TestLayout layout = GetParam();
  for (const char* algorithm : {"auto", "direct"}) {
    layout.config.algorithm = algorithm;
    const auto check_all = [&](Communicator& comm) {
      const auto arena = Arena::make(layout, comm, kMiB);
      check_random_scenarios(comm, *arena, 5, 12, 4000, true);
    };
    run_ranks(layout, 3, check_all, [](int) {
      shrink_chunks();
      test_hooks.thresholds.max_full_slices = 2;
    });
  }
}

TEST_P(OverUcx, AnInputMayBeReadOnlyAndAForkedChildKeepsTheBuffers) {
  run_ranks(GetParam(), 2, [](Communicator& comm) {
    const Mapping pages(kPosted * sizeof(int));
    std::iota(pages.as<int>(), pages.as<int>() + kPosted, comm.rank());
    ASSERT_EQ(mprotect(pages.data(), pages.size(), PROT_READ), 0);
    std::vector<int> got(kPosted);
    const int peer = 1 - comm.rank();
    comm.exchange({{{pages.as<const int>(), kPosted}, peer}}, {{got, peer}});
    EXPECT_TRUE(holds_in_child([&] { return got == numbers_from(peer, kPosted); }));
    expect_working(std::move(comm));
  });
}

// The ranks differ in the size of the message, or only in the type of its elements.
TEST_P(OverUcx, ACallThatDiffersWritesNothing) {
  for (const bool same_size : {true, false}) {
    run_ranks(GetParam(), 2, [&](Communicator& comm) {
      comm.barrier();
      std::vector<int> data(2 * kPosted, comm.rank() == 0 ? 1 : kUntouched);
      const Buffer sent(data.data(), same_size ? kPosted : 2 * kPosted,
                        same_size ? DataType::f32 : DataType::i32);
      expect_error(ErrorCode::mismatch, {}, [&] {
        comm.broadcast(comm.rank() == 0 ? sent : Buffer(data.data(), kPosted), 0);
        if (comm.rank() == 0) comm.barrier();  // A root may be done before anybody has looked.
      });
      EXPECT_TRUE(comm.rank() == 0 || is_untouched(data));
    });
  }
}

// One rank posts its end of a transfer, and stops. The other's call must end without it. Then that
// one reuses its buffer, and the first resumes.
TEST_P(OverUcx, AStoppedRankThatResumesNeitherWritesNorGetsWrongData) {
  for (const int stopped : {0, 1}) {
    const auto body = [&](Communicator& comm) {
      const pid_t victim = pid_of(comm, stopped);
      std::vector<int> in = numbers_from(0, 2 * kPosted);
      std::vector<int> out(kPosted);
      if (comm.rank() == stopped) {
        const Work work = comm.scatter(in, out, 0, {.async = true});
        std::this_thread::sleep_for(200ms);
        (void)raise(SIGSTOP);
        expect_error(ErrorCode::timeout, {}, [&] {
          work.wait();
          if (stopped == 0) comm.barrier();  // A sender is done once its data has been read.
        });
        return;
      }
      wait_until_stopped(victim);
      const Error error = expect_error(ErrorCode::timeout, {},
                                       [&] { comm.scatter(in, out, 0, {.timeout = 300ms}); });
      EXPECT_EQ(error.ranks(), std::vector{stopped}) << error.what();
      std::ranges::fill(in, kUntouched);
      std::ranges::fill(out, kUntouched);
      kill(victim, SIGCONT);
      std::this_thread::sleep_for(500ms);
      EXPECT_TRUE(is_untouched(in) && is_untouched(out));
    };
    run_ranks(GetParam(), 2, body, [](int) { set_variable("UCX_RNDV_SCHEME", "put_zcopy"); });
  }
}

// Keeps large transfers going in both directions, until a call throws.
Error transfer_until(ErrorCode code, Communicator& comm, std::vector<int>& data, bool messages,
                     milliseconds timeout) {
  const Buffer first(data.data(), data.size() / 2);
  const Buffer second(&data[data.size() / 2], data.size() / 2);
  const int next = (comm.rank() + 1) % comm.size();
  const int previous = (comm.rank() + comm.size() - 1) % comm.size();
  return expect_error(code, {}, [&] {
    while (true) {
      if (messages)
        comm.exchange({{first, next}}, {{second, previous}}, {.timeout = timeout});
      else
        comm.allreduce(data, {.op = Op::max, .timeout = timeout});
    }
  });
}

TEST_P(OverUcx, ARankStoppedInMidTransferWritesNothingLater) {
  for (const bool messages : {false, true}) {
    run_ranks(GetParam(), 2, [&](Communicator& comm) {
      const pid_t victim = pid_of(comm, 1);
      std::vector<int> data(2 * kPosted, 1);
      comm.exchange({{{data.data(), 1}, 1 - comm.rank()}}, {{{&data[1], 1}, 1 - comm.rank()}});
      const auto stopper = inject_fault(comm, 1, [&] { kill(victim, SIGSTOP); });
      const Error error = transfer_until(ErrorCode::timeout, comm, data, messages, 1s);
      if (comm.rank() == 1) return;
      EXPECT_EQ(error.ranks(), std::vector{1}) << error.what();
      std::ranges::fill(data, kUntouched);
      wait_until_stopped(victim);
      kill(victim, SIGCONT);
      std::this_thread::sleep_for(500ms);
      EXPECT_TRUE(is_untouched(data));
    });
  }
}

TEST_P(OverUcx, ARankKilledInMidTransferIsNamedAndTheOthersGoOn) {
  const auto body = [](Communicator& comm) {
    std::vector<int> data(2 * kPosted, 1);
    comm.allreduce(data);
    const auto killer = inject_fault(comm, 1, die);
    const Deadline deadline = Clock::now() + 60s;
    const Error error = transfer_until(ErrorCode::peer_lost, comm, data, false, 60s);
    EXPECT_LT(Clock::now(), deadline) << "only the timeout found the death";
    EXPECT_EQ(error.ranks(), std::vector{1}) << error.what();
    std::ranges::fill(data, kUntouched);
    expect_working(comm.shrink());
    EXPECT_TRUE(is_untouched(data));
  };
  run_ranks(GetParam(), 3, body, {}, {1});
}

// Each new group makes its own connections, so the fault is likely to meet one half made.
// CHAOS_ROUNDS sets how many jobs are tried.
TEST_P(OverUcx, AFaultWhileRanksConnectCrashesNobody) {
  constexpr int kRanks = 4;
  std::mt19937 random(number_from_environment("CHAOS_SEED", 1));
  for (int job = 0; job < number_from_environment("CHAOS_ROUNDS", 10) && !HasFailure(); ++job) {
    const bool kills = job % 2 == 0;
    const std::chrono::microseconds delay(random() % 40'000);
    const auto body = [&](Communicator& comm) {
      std::jthread injector;
      const auto connect_again_and_again = [&] {
        comm.barrier();
        comm.barrier();
        injector = std::jthread([&] {
          std::this_thread::sleep_for(delay);
          if (comm.rank() == 1) kills ? (void)raise(SIGKILL) : comm.abort();
        });
        for (std::vector<int> in(kRanks * 10'000), out(in.size());;)
          comm.split(0).alltoall(in, out);
      };
      const Error error = expect_error(kills ? ErrorCode::peer_lost : ErrorCode::aborted, {},
                                       connect_again_and_again);
      EXPECT_EQ(error.job_ranks(), std::vector{1}) << error.what();
      expect_working(comm.shrink());
    };
    run_ranks(GetParam(), kRanks, body, {}, kills ? std::set{1} : std::set<int>{});
  }
}

// Small sends are not flushed one by one, and must arrive even so.
TEST_P(OverUcx, ASlowRankGetsWhatAFinishedOneSent) {
  for (const bool closes : {true, false}) {
    run_ranks(GetParam(), 2, [&](Communicator& comm) {
      comm.barrier();
      if (comm.rank() == 1) std::this_thread::sleep_for(500ms);
      for (int call = 0; call < 100; ++call) {
        std::vector<int> data = numbers_from(comm.rank() == 0 ? call : 0, 1001);
        comm.broadcast(data, 0);
        ASSERT_EQ(data, numbers_from(call, 1001));
      }
      // NOLINTNEXTLINE(concurrency-mt-unsafe)
      if (comm.rank() == 0 && !closes) std::exit(HasFailure() ? 1 : 0);
    });
  }
}

// exit() flushes streams after the libraries' destructors. A slow one gives the other thread time.
TEST_P(OverUcx, AThreadInACallOutlivesUcxAtExit) {
  run_ranks(GetParam(), 3, [](Communicator& world) {
    static auto* const comm = new Communicator(world.split(0));  // Open at exit, yet no leak.
    std::thread([] {
      std::vector<int> data(50'000);
      transfer_until(ErrorCode::peer_lost, *comm, data, false, 60s);
    }).detach();
    const auto write_slowly = [](void*, const char*, size_t bytes) {
      std::this_thread::sleep_for(500ms);
      return static_cast<ssize_t>(bytes);
    };
    (void)std::fputc('x', fopencookie(nullptr, "w", {nullptr, write_slowly, nullptr, nullptr}));
    std::this_thread::sleep_for(100ms * (1 + 2 * world.rank()));
    std::exit(0);  // NOLINT(concurrency-mt-unsafe)
  });
}

TEST_P(OverUcx, AStandardStreamThatClosesAfterThePeerHasDialledStaysClosed) {
  for (const int closer : {0, 1}) {
    run_ranks(GetParam(), 2, [&](Communicator& comm) {
      comm.barrier();
      if (comm.rank() == closer) {
        std::this_thread::sleep_for(200ms);
        close(STDIN_FILENO);
      }
      int got = -1;
      const int own = comm.rank();
      comm.exchange({{own, 1 - own}}, {{got, 1 - own}});
      EXPECT_EQ(got, 1 - own);
      EXPECT_TRUE(own != closer || (fcntl(STDIN_FILENO, F_GETFL) & O_PATH) != 0);
    });
  }
}

TEST_P(OverUcx, RunningOutOfDescriptorsNamesTheLimit) {
  if (kSanitized) GTEST_SKIP() << "the sanitizers need descriptors of their own";
  for (const int spare : {0, 1, 3, 6}) {
    run_ranks(GetParam(), 2, [&](Communicator& comm) {
      comm.barrier();
      std::vector<Descriptor> taken;
      if (comm.rank() == 0) {
        const rlimit low{200, 200};
        ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &low), 0);
        while (Descriptor one{dup(STDERR_FILENO)}) taken.push_back(std::move(one));
        taken.resize(taken.size() - spare);
      }
      expect_error(ErrorCode::system, {"ulimit -n, which is 200"}, [&] {
        int value = 0;
        comm.rank() == 0 ? comm.send(value, 1) : comm.recv(value, 0);
        comm.barrier();
      });
      const Communicator closed = std::move(comm);
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Transports, OverUcx,
                         testing::Values(ucx_layout("tcp"), ucx_layout("cma"), ucx_layout("verbs")),
                         testing::PrintToStringParamName());

TEST(UcxSettings, TheProgramKeepsItsSignalStack) {
  SKIP_WITHOUT(ucx_layout("tcp"));
  std::vector<char> own(kMiB);
  const auto set_stack = [&](int /*rank*/) {
    const stack_t stack{own.data(), 0, own.size()};
    sigaltstack(&stack, nullptr);
  };
  const auto check_stack = [&](Communicator& comm) {
    expect_working(std::move(comm));
    stack_t stack{};
    sigaltstack(nullptr, &stack);
    EXPECT_EQ(stack.ss_sp, own.data());
  };
  run_ranks(ucx_layout("tcp"), 2, check_stack, set_stack);
}

// Only the middle interface is named, and only the given ports are listened at.
TEST(UcxSettings, ItsTcpKeepsToTheInterfaceAndThePorts) {
  SKIP_WITHOUT(ucx_layout("tcp"));
  SKIP_WITHOUT(layout("namespaces"));
  const TemporaryDirectory directory;
  in_child([&] {
    use_ucx_over("tcp");
    set_variable("UCX_NET_DEVICES", "eth0");
    const Network network(2, 3);
    network.on_each_host([&](int host) {
      shell("mount -t sysfs none /sys");  // UCX lists the interfaces there.
      Communicator comm =
          Communicator::connect(host, 2, directory.url(),
                                {.transport = "ucx", .interface = "eth1", .ports = "50000-50009"});
      std::vector<int> data(kPosted, 1);
      comm.allreduce(data);
      EXPECT_GE(bytes_sent(1), kPosted * sizeof(int));
      EXPECT_EQ(bytes_sent(0) + bytes_sent(2), 0);
      shell(
          "test $(ss -Hltn | wc -l) -ge 2 && test -z \"$(ss -Hltn 'sport < 50000 or sport > "
          "50009')\"");
      comm.barrier();
    });
  });
}

TEST(UcxSettings, TooFewPortsAreAnError) {
  SKIP_WITHOUT(ucx_layout("tcp"));
  SKIP_WITHOUT(layout("namespaces"));
  const TemporaryDirectory directory;
  in_child([&] {
    use_ucx_over("tcp");
    Network(2).on_each_host([&](int host) {
      expect_error(ErrorCode::system, {"TUTTI_PORTS"}, [&] {
        Communicator::connect(host, 2, directory.url(),
                              {.transport = "ucx", .ports = "50000-50000"})
            .barrier();
      });
    });
  });
}

}  // namespace
}  // namespace tutti::test
