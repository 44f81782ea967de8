// Connecting a job through each kind of rendezvous, and the errors when that fails.

#include <netinet/in.h>
#include <sys/resource.h>

#include <csignal>
#include <deque>
#include <mutex>
#include <thread>

#include "benchmarks/memory_store.h"
#include "collective/job.h"
#include "tests/support/checks.h"
#include "transport/rendezvous/file_store.h"

namespace tutti::test {
namespace {

class Rendezvous : public testing::TestWithParam<std::string> {
 protected:
  TemporaryDirectory directory_;
  std::string url_ = GetParam() == "file" ? directory_.url() + "/not yet there"
                                          : fmt::format("tcp://127.0.0.1:{}", free_port());
};

TEST_P(Rendezvous, ServesOneJobAfterAnotherWithRankZeroLate) {
  for (const int size : {5, 2, 1}) {
    in_processes(size, [&](int rank) {
      if (rank == 0) std::this_thread::sleep_for(100ms);
      expect_working(Communicator::connect(rank, size, url_, {.timeout = 60s}));
    });
  }
}

TEST(Invitation, ServesOneJob) {
  in_child([] {
    const Config config{.timeout = 60s, .interface = "lo"};
    const std::string invitation = Communicator::invite(config);
    EXPECT_LE(invitation.size(), 127);
    std::string forged = invitation;
    forged[20] = forged[20] == '0' ? '1' : '0';
    expect_error(ErrorCode::mismatch, {"invitation"},
                 [&] { Communicator::connect(0, 3, forged, config); });
    for (const size_t cut : {invitation.find('@'), invitation.find('@') + 1}) {
      expect_error(ErrorCode::invalid_argument, {"damaged"},
                   [&] { Communicator::connect(0, 3, invitation.substr(0, cut), config); });
    }
    in_threads(3, [&](int r) { expect_working(Communicator::connect(r, 3, invitation, config)); });
    expect_error(ErrorCode::peer_lost, {"used up"},
                 [&] { Communicator::connect(0, 3, invitation, config); });
  });
}

TEST(Invitation, ListsTheAbsentRank) {
  in_child([] {
    const std::string invitation = Communicator::invite({.interface = "lo"});
    in_threads(2, [&](int index) {
      expect_error(ErrorCode::timeout, {"rank 0 of 3"},
                   [&] { Communicator::connect(index + 1, 3, invitation, {.timeout = 1s}); });
    });
  });
}

TEST_P(Rendezvous, ListsTheAbsentRank) {
  in_processes(2, [&](int index) {
    EXPECT_EQ(expect_error(ErrorCode::timeout, {"rank 1 of 3"},
                           [&] { Communicator::connect(2 * index, 3, url_, {.timeout = 1s}); })
                  .ranks(),
              std::vector{1});
  });
}

TEST_P(Rendezvous, OutlastsASuspensionOfTheJob) {
  in_processes(3, [&](int rank) {
    const pid_t own = getpid();
    if (fork() == 0) {
      std::this_thread::sleep_for(300ms);
      kill(own, SIGSTOP);
      std::this_thread::sleep_for(4s);
      _exit(kill(own, SIGCONT));
    }
    for (int i = 0; i < 50 && rank == 2; ++i) std::this_thread::sleep_for(10ms);
    expect_working(Communicator::connect(rank, 3, url_, {.timeout = 3500ms}));
  });
}

TEST_P(Rendezvous, ShowsSettingsThatDiffer) {
  in_processes(3, [&](int rank) {
    const Error error = expect_error(
        ErrorCode::mismatch, {"algorithm=ring", "algorithm=auto"},
        [&] { Communicator::connect(rank, 3, url_, {.algorithm = rank == 0 ? "ring" : ""}); });
    EXPECT_EQ(error.ranks(), std::vector{0});
  });
}

TEST_P(Rendezvous, ShowsVersionsThatDiffer) {
  in_processes(2, [&](int rank) {
    const BootstrapArgs bootstrap{rank, 2, 60s};
    expect_error(ErrorCode::mismatch, {"protocol=1", "protocol=2"},
                 [&] { Job(bootstrap, *open_rendezvous(bootstrap, url_), {}, 1 + rank); });
  });
}

INSTANTIATE_TEST_SUITE_P(Urls, Rendezvous, testing::Values("file", "tcp"),
                         [](const auto& info) { return info.param; });

TEST(Connect, IgnoresStrayClients) {
  const int port = free_port();
  in_processes(2, [&](int rank) {
    std::vector<Descriptor> strays;
    while (rank == 1 && strays.size() < 3) {
      if (Descriptor socket = connect_to(Address::resolve("127.0.0.1", port)[0], Clock::now() + 1s))
        strays.push_back(std::move(socket));
    }
    if (rank == 1) {
      EXPECT_GT(send(strays[0].get(), "GET / HTTP/1.1\r\n\r\n", 18, MSG_NOSIGNAL), 0);
      strays.pop_back();
    }
    expect_working(
        Communicator::connect(rank, 2, fmt::format("tcp://127.0.0.1:{}", port), {.timeout = 60s}));
  });
}

TEST(Connect, ALateRankIsToldWhoDiedAtTheRendezvous) {
  const std::string url = fmt::format("tcp://127.0.0.1:{}", free_port());
  in_processes(4,
               [&](int rank) {
                 const std::jthread killer([rank] {
                   std::this_thread::sleep_for(rank == 2 ? 1s : 0s);
                   if (rank == 2) (void)raise(SIGKILL);
                 });
                 if (rank == 1) std::this_thread::sleep_for(1500ms);
                 EXPECT_EQ(
                     expect_error(ErrorCode::peer_lost, {"rank 2 left"},
                                  [&] { Communicator::connect(rank, 4, url, {.timeout = 60s}); })
                         .ranks(),
                     std::vector{2});
               },
               {2});
}

TEST(Connect, RefusesAnotherSecret) {
  const std::string url = fmt::format("tcp://127.0.0.1:{}", free_port());
  const TemporaryDirectory directory;
  in_processes(2, [&](int rank) {
    const Config config{.timeout = rank == 0 ? 2s : 60s, .secret = rank == 0 ? "ours" : "theirs"};
    expect_error(rank == 0 ? ErrorCode::timeout : ErrorCode::mismatch, {"TUTTI_SECRET"},
                 [&] { Communicator::connect(rank, 2, url, config); });
    const Error error = expect_error(ErrorCode::mismatch, {"TUTTI_SECRET"}, [&] {
      Communicator::connect(rank, 2, directory.url(), {.secret = config.secret});
    });
    EXPECT_PRED_FORMAT2(testing::IsNotSubstring, "theirs", error.what());
  });
}

// Takes a while over each operation, and counts them.
class SlowStore final : public Store {
 public:
  void set(const std::string& key, const std::string& value) override {
    count_and_delay();
    store_.set(key, value);
  }
  std::optional<std::string> get(const std::string& key) override {
    count_and_delay();
    return store_.get(key);
  }
  std::atomic<int> operations{0};

 private:
  void count_and_delay() {
    ++operations;
    std::this_thread::sleep_for(10ms);
  }
  bench::MemoryStore store_;
};

TEST(Connect, StoreTrafficGrowsAboutLinearly) {
  for (const int size : {4, 16, 64}) {
    in_child([&] {
      SlowStore store;
      in_threads(size, [&](int rank) { expect_working(Communicator::connect(rank, size, store)); });
      EXPECT_LT(store.operations, 40 * size);
    });
  }
}

TEST(Connect, ALongTableIsSplitOverSeveralValues) {
  // Refuses what etcd would.
  struct LimitedStore final : Store {
    void set(const std::string& key, const std::string& value) override {
      EXPECT_LE(value.size(), 3 * kMiB / 2);
      store.set(key, value);
    }
    std::optional<std::string> get(const std::string& key) override { return store.get(key); }
    bench::MemoryStore store;
  };
  const auto store = std::make_shared<LimitedStore>();
  // Long payloads stand in for thousands of ranks. Each job finds the parts of the one before.
  for (const size_t bytes : {900'001, 700'003, 5}) {
    const auto payload = [&](int rank) {
      std::string text;
      while (text.size() < bytes) text += fmt::format("{} {} {},", bytes, rank, text.size());
      return text;
    };
    const std::vector expected{payload(0), payload(1), payload(2)};
    in_threads(3, [&](int rank) {
      EXPECT_TRUE(store_rendezvous({rank, 3, 60s}, store)->exchange(expected[rank]) == expected);
    });
  }
}

TEST(Connect, OfTwoJobsInOneDirectoryOneGoesOnAndTheOtherIsTold) {
  const LaunchId early{"step 1", "steps", {1}};
  const LaunchId late{"step 2", "steps", {2}};
  struct Case {
    LaunchId first, second;
    int loser;
    const char* words;
  };
  for (const Case& jobs : {Case{{}, {}, 0, "give each job its own"}, Case{early, late, 0, "step 2"},
                           Case{late, early, 1, "step 2"}}) {
    const TemporaryDirectory directory;
    const auto exchange = [&](int rank, const LaunchId& launch) {
      return open_rendezvous({.rank = rank, .size = 2, .timeout = 60s, .launch = launch},
                             directory.url())
          ->exchange(std::to_string(rank));
    };
    in_threads(2, [&](int job) {
      while (job == 1 && !exists(directory.path() / "tutti-session"))
        std::this_thread::sleep_for(1ms);
      const LaunchId& launch = job == 0 ? jobs.first : jobs.second;
      if (job == jobs.loser)
        expect_error(ErrorCode::mismatch, {jobs.words}, [&] { exchange(0, launch); });
      // The loser's thread goes on as the winner's other rank.
      EXPECT_EQ(exchange(job == jobs.loser ? 1 : 0, jobs.loser == 0 ? jobs.second : jobs.first),
                (std::vector<std::string>{"0", "1"}));
    });
  }
}

TEST(Connect, AFileThatCannotBeReadIsAnErrorAndAMissingOneIsNot) {
  const TemporaryDirectory directory;
  FileStore store(directory.path());
  EXPECT_EQ(store.get("key"), std::nullopt);
  create_directory(directory.path() / "key");
  expect_error(ErrorCode::system, {"cannot read", "key"}, [&] { store.get("key"); });
}

TEST(Connect, RankZeroHoldsMoreSocketsThanItsSoftLimit) {
  constexpr int kRanks = 41;
  const std::string url = fmt::format("tcp://127.0.0.1:{}", free_port());
  in_processes(2, [&](int process) {
    const auto join = [&](int rank) {
      EXPECT_EQ(open_rendezvous({rank, kRanks, 60s}, url)->exchange(std::to_string(rank))[7], "7");
    };
    if (process == 1) return in_threads(kRanks - 1, [&](int index) { join(index + 1); });
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    const rlim_t soft = limit.rlim_cur = count_entries("/proc/self/fd") + kRanks / 2;
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
    join(0);
    getrlimit(RLIMIT_NOFILE, &limit);
    EXPECT_EQ(limit.rlim_cur, soft);
  });
}

TEST(Connect, TakesAHundredAndTwentyEightProcessesWithinTheUsualLimit) {
  for (const char* transport : {"auto", "tcp"}) {
    const std::string url = fmt::format("tcp://127.0.0.1:{}", free_port());
    in_processes(128, [&](int rank) {
      const rlimit limit{1024, 1024};
      ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
      set_variable("OPENSSL_CONF", "/dev/null");  // Some systems ask for a far slower curve.
      Communicator comm = Communicator::connect(rank, 128, url, {.transport = transport});
      std::vector<int> parts(128, rank);
      comm.alltoall(parts, parts);  // A connection to every other rank.
      for (int peer = 0; peer < 128; ++peer) ASSERT_EQ(parts[peer], peer);
      expect_working(std::move(comm));
    });
  }
}

TEST(Connect, OpensNoConnectionToMostRanks) {
  constexpr size_t kRanks = 32;
  const TemporaryDirectory directory;
  in_processes(kRanks, [&](int rank) {
    const size_t before = count_entries("/proc/self/fd");
    Communicator comm = Communicator::connect(rank, kRanks, directory.url(), {.transport = "tcp"});
    EXPECT_LT(count_entries("/proc/self/fd") - before, kRanks - 1);
    expect_working(std::move(comm));
  });
}

TEST(Connect, TakesAnIpv6AddressWithOrWithoutBrackets) {
  for (const char* url : {"tcp://[::1]:5000", "tcp://::1:5000", "tcp://[::]:5000", "tcp://:::5000"})
    EXPECT_EQ(Communicator::connect(0, 1, url).size(), 1) << url;
}

TEST(Connect, RefusesBadArguments) {
  for (const char* url :
       {"", "localhost:5000", "tcp://localhost", "tcp://localhost:0", "tcp://localhost:http",
        "file://relative", "tcp://[]:5000", "tcp://::1", "tcp://fd00::1", "tcp://two words:5000"}) {
    expect_error(ErrorCode::invalid_argument, {"rendezvous"},
                 [&] { Communicator::connect(0, 2, url); });
  }
  expect_error(ErrorCode::invalid_argument, {"rank is 2"},
               [] { Communicator::connect(2, 2, "file:///tmp"); });
  expect_error(ErrorCode::invalid_argument, {"size is 0"},
               [] { Communicator::connect(0, 0, "file:///tmp"); });
}

// A user's transport between threads, which sends only a few bytes per call.
class Trickle final : public Transport {
 public:
  struct Wires {
    std::mutex mutex;
    std::map<std::pair<std::string, std::string>, std::deque<char>> bytes;
    int addresses = 0;
    size_t bytes_sent = 0;
  };
  explicit Trickle(Wires& wires) : wires_(wires) {}

  std::string address() override {
    const std::lock_guard lock(wires_.mutex);
    return own_ = std::string(++wires_.addresses, 'x');
  }
  void connect(int /*rank*/, const std::vector<std::string>& addresses) override {
    all_ = addresses;
  }
  bool reaches(int /*peer*/) const override { return true; }
  size_t send(int peer, Bytes head, Bytes body) override {
    const std::lock_guard lock(wires_.mutex);
    const Bytes part = head.size > 0 ? head : body;
    const size_t size = std::min<size_t>(part.size, head.size > 0 ? 7 : 997);
    std::copy_n(static_cast<const char*>(part.data), size,
                std::back_inserter(wires_.bytes[{own_, all_[peer]}]));
    wires_.bytes_sent += size;
    return size;
  }
  size_t receive(int peer, void* data, size_t size) override {
    const std::lock_guard lock(wires_.mutex);
    auto& wire = wires_.bytes[{all_[peer], own_}];
    size = std::min(size, wire.size());
    std::copy_n(wire.begin(), size, static_cast<char*>(data));
    wire.erase(wire.begin(), wire.begin() + static_cast<ptrdiff_t>(size));
    return size;
  }

 private:
  Wires& wires_;
  std::string own_;
  std::vector<std::string> all_;
};

TEST(Connect, TakesTheUsersOwnStoreAndTransport) {
  bench::MemoryStore store;
  Trickle::Wires wires;
  Config config{.make_transport = [&] { return std::make_unique<Trickle>(wires); }};
  config.log = "info";
  testing::internal::CaptureStderr();
  in_threads(3, [&](int rank) {
    Communicator comm = Communicator::connect(rank, 3, store, config);
    check_random_scenarios(comm, *Arena::make({}, comm, kMiB), 1, 60, 20'000, true);
    const std::vector own(5000, rank);
    std::vector<int> theirs(5000);
    comm.exchange({{own, (rank + 1) % 3}}, {{theirs, (rank + 2) % 3}});
    EXPECT_EQ(theirs, std::vector(5000, (rank + 2) % 3));
  });
  const std::string log = testing::internal::GetCapturedStderr();
  EXPECT_NE(log.find("over Config::make_transport"), std::string::npos) << log;
  EXPECT_GT(wires.bytes_sent, 100'000);
}

}  // namespace
}  // namespace tutti::test
