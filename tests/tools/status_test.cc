// What tutti-status says of jobs that are stuck or slow. Each job then goes on, and checks its
// sums.

#include <fstream>

#include "collective/host_comm.h"
#include "tests/support/network.h"
#include "tests/tools/observed_job.h"

namespace tutti::test {
namespace {

using Json = ObservedJob::Json;
using testing::IsSubstring;

void check_a_sum(Communicator& comm) {
  std::vector<int> values{comm.rank(), 7, -2 * comm.rank()};
  comm.allreduce(values);
  const int sum = comm.size() * (comm.size() - 1) / 2;
  EXPECT_EQ(values, (std::vector{sum, 7 * comm.size(), -2 * sum}));
}

Json ranks_except(int size, const RankSet& others) {
  return (Membership::whole_job(size)->set() - others).list();
}

// All other ranks are in one row, and wait for `culprit`, who has a row of its own.
auto all_wait_for(int culprit, const char* state) {
  return [=](const Json& job) {
    const Json& rows = job["states"];
    return job["waits_lead_to"] == Json{culprit} && job["cycle"].empty() && rows.size() == 2 &&
           rows[0]["ranks"] == ranks_except(job["size"], {culprit}) &&
           rows[0]["waits_for"] == Json{culprit} && rows[1]["state"] == state;
  };
}

auto leads_to(int culprit) {
  return [=](const Json& job) { return job["waits_lead_to"] == Json{culprit}; };
}

class StuckJob : public testing::TestWithParam<int> {
 protected:
  const int size = GetParam();
  const int culprit = size * 2 / 3;
  ObservedJob job{size};
};
INSTANTIATE_TEST_SUITE_P(Small, StuckJob, testing::Values(4, 7), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(OfHundreds, StuckJob, testing::Values(256),
                         testing::PrintToStringParamName());

TEST_P(StuckJob, ASleepingRankIsNamed) {
  job.run(
      [&](int rank) {
        Communicator comm = job.connect(rank);
        comm.barrier();
        if (rank == culprit) job.sleep_until_released();
        check_a_sum(comm);
      },
      [&] {
        for (const int asked : {0, culprit}) {
          const std::string text = job.expect_status(asked, all_wait_for(culprit, "not_waiting"));
          EXPECT_PRED_FORMAT2(IsSubstring, "in call 3 (allreduce: i32 x 3, sum)", text);
          EXPECT_PRED_FORMAT2(IsSubstring, "call 2 (barrier)", text);
          EXPECT_PRED_FORMAT2(IsSubstring, fmt::format("pid {}).\n", job.pid(culprit)), text);
        }
      });
}

TEST_P(StuckJob, AStoppedRankIsNamedEvenIfItIsTheOneAsked) {
  job.run(
      [&](int rank) {
        Communicator comm = job.connect(rank);
        if (rank == culprit) (void)raise(SIGSTOP);
        check_a_sum(comm);
      },
      [&] {
        for (const int asked : {0, culprit})
          job.expect_status(asked, all_wait_for(culprit, "stopped"));
      });
}

// Two ranks call two communicators in opposite orders. The calls are `async`, so that the job can
// go on.
TEST_P(StuckJob, ACycleAcrossTwoGroupsIsNamed) {
  job.run(
      [&](int rank) {
        Communicator comm = job.connect(rank);
        if (rank == 1 || rank == culprit) {
          std::array pair{comm.subgroup({1, culprit}), comm.subgroup({culprit, 1})};
          const Work first = pair[rank == 1 ? 0 : 1].barrier({.async = true});
          job.sleep_until_released();
          pair[rank == 1 ? 1 : 0].barrier();
          first.wait();
        }
        check_a_sum(comm);
      },
      [&] {
        const std::string text = job.expect_status(0, [&](const Json& status) {
          return status["cycle"] == Json{1, culprit} && status["waits_lead_to"].empty() &&
                 status["communicators"].size() == 3 && status["states"].size() == 3 &&
                 status["states"][0]["ranks"] == ranks_except(size, {1, culprit});
        });
        EXPECT_PRED_FORMAT2(IsSubstring, "There is a cycle of waits among ranks 1", text);
      });
}

// With no GPU. The wait is reported as a replayed kernel's is: by the number of the captured call,
// which all ranks have made, and by one awaited rank.
TEST_P(StuckJob, AMissedReplayIsNamed) {
  struct Replay final : WatchedWait {
    std::optional<Stall> stall() override { return Stall{.sequence = sequence, .peer = peer}; }
    uint64_t sequence = 0;
    int peer = 0;
  };
  job.run(
      [&](int rank) {
        const BootstrapArgs bootstrap{rank, size, 200s};
        HostComm comm(
            std::make_shared<Job>(bootstrap, *open_rendezvous(bootstrap, job.url()), Settings()), 1,
            Membership::whole_job(size)->job_ranks(), Settings().timeout);
        comm.open(true);
        Call captured{.collective = Collective::allreduce, .on_device = true, .count = 8};
        comm.health()->number(captured);
        Replay replay;
        replay.sequence = captured.sequence;
        replay.peer = (rank + 1) % size;
        std::optional<WaitRegistration> registration;
        if (rank != culprit) registration.emplace(*comm.health(), replay);
        job.arrive(rank);
        job.sleep_until_released();
      },
      [&] {
        const std::string text = job.expect_status(0, all_wait_for(culprit, "not_waiting"));
        EXPECT_PRED_FORMAT2(IsSubstring, "its graph was not replayed", text);
      });
}

// Rank 0 waits for rank 1, which waits in a subgroup for rank 2, which waits for a message of
// rank 4.
TEST(Status, FollowsAChainThroughGroupsAndMessages) {
  ObservedJob job(5);
  job.run(
      [&](int rank) {
        Communicator comm = job.connect(rank, {.transport = "tcp"});
        Communicator part = comm.split(rank == 1 || rank == 2 ? 1 : 0);
        std::vector<int> message{rank, rank};
        if (rank == 4) job.sleep_until_released();
        if (rank == 4) comm.send(message, 2, {.tag = 9});
        if (rank == 2) comm.recv(message, 4, {.tag = 9});
        if (rank == 1 || rank == 2) check_a_sum(part);
        check_a_sum(comm);
      },
      [&] {
        const std::string text = job.expect_status(3, [](const Json& status) {
          return status["waits_lead_to"] == Json{4} && status["states"].size() == 4 &&
                 status["states"][0]["waits_for"] == Json{1, 2, 4};
        });
        EXPECT_PRED_FORMAT2(IsSubstring, "for rank 4, in recv (i32 x 2, tag 9)", text);
      });
}

// As in PyTorch, where each process group is a job.
TEST(Status, FollowsAChainThroughAnotherJobOfTheSameProcesses) {
  ObservedJob job(3);
  const TemporaryDirectory other;
  job.run(
      [&](int rank) {
        Communicator comm = job.connect(rank);
        if (rank > 0) {
          Communicator pair = Communicator::connect(2 - rank, 2, other.url());
          if (rank == 2) job.sleep_until_released();
          check_a_sum(pair);
        }
        check_a_sum(comm);
      },
      [&] {
        const std::string text = job.expect_status(0, [](const Json& status) {
          return status["waits_lead_to"] == Json{2} && status["states"].size() == 3;
        });
        EXPECT_PRED_FORMAT2(IsSubstring, "of another job", text);
      });
}

TEST(Status, ARankThatIsConnectingToAnotherJobIsNotBlamed) {
  ObservedJob job(3);
  const TemporaryDirectory other;
  job.run(
      [&](int rank) {
        Communicator comm = job.connect(rank);
        if (rank == 2) job.sleep_until_released();
        if (rank > 0) expect_working(Communicator::connect(rank - 1, 2, other.url()));
        check_a_sum(comm);
      },
      [&] { job.expect_status(0, leads_to(2)); });
}

// Rank 0 serves requests from any source, and answers when it has them all.
TEST(Status, AServerThatWaitsForAnyRankIsNotBlamed) {
  ObservedJob job(4);
  job.run(
      [&](int rank) {
        Communicator comm = job.connect(rank);
        std::vector<int> message{rank};
        if (rank == 2) job.sleep_until_released();
        if (rank > 0) comm.send(message, 0);
        if (rank > 0) comm.recv(message, 0, {.tag = 1});
        for (int peer = 1; rank == 0 && peer < 4; ++peer) comm.recv(message, any_source);
        for (int peer = 1; rank == 0 && peer < 4; ++peer) comm.send(message, peer, {.tag = 1});
      },
      [&] {
        const std::string text = job.expect_status(0, leads_to(2));
        EXPECT_PRED_FORMAT2(IsSubstring, "in recv (i32 x 1, tag 1) or an earlier message", text);
      });
}

TEST(Status, AShrinkWaitsForTheRankThatHasNotCalledIt) {
  ObservedJob job(5);
  job.run(
      [&](int rank) {
        Communicator comm = job.connect(rank);
        comm.barrier();
        if (rank == 1) die();
        expect_error(ErrorCode::peer_lost, {}, [&] { comm.barrier(); });
        if (rank == 2) job.sleep_until_released();
        expect_working(comm.shrink());
      },
      [&] { EXPECT_PRED_FORMAT2(IsSubstring, "in shrink", job.expect_status(0, leads_to(2))); },
      {1});
}

// As in containers on the host's network, each rank is process 1.
TEST(Status, TellsRanksApartThatHaveTheSamePid) {
  SKIP_WITHOUT(layout("namespaces"));
  if (kSanitized) GTEST_SKIP() << "the sanitizers need a /proc of the process's own PID namespace";
  ObservedJob job(3);
  job.run(
      [&](int rank) {
        ASSERT_EQ(unshare(CLONE_NEWPID), 0);
        in_child([&] {
          Communicator comm = Communicator::connect(rank, 3, job.url());
          job.arrive(rank, std::stoi(std::filesystem::read_symlink("/proc/self")));
          if (rank == 1) job.sleep_until_released();
          check_a_sum(comm);
        });
      },
      [&] {
        kill(job.pid(1), SIGSTOP);
        EXPECT_PRED_FORMAT2(IsSubstring, fmt::format("pid 1, which is {} here", job.pid(1)),
                            job.expect_status(1, all_wait_for(1, "stopped")));
      });
}

// As in a rootless container, the ranks take themselves for another user.
TEST(Status, FindsRanksInAUserNamespace) {
  if (kSanitized) GTEST_SKIP() << "a process with a sanitizer's threads cannot enter one";
  if (!holds_in_child([] { return unshare(CLONE_NEWUSER) == 0; }))
    GTEST_SKIP() << "user namespaces are not allowed";
  ObservedJob job(2);
  job.run(
      [&](int rank) {
        const uid_t outer = geteuid();
        ASSERT_EQ(unshare(CLONE_NEWUSER), 0);
        std::ofstream("/proc/self/uid_map") << fmt::format("{} {} 1", outer + 1, outer);
        Communicator comm = job.connect(rank);
        if (rank == 1) job.sleep_until_released();
        check_a_sum(comm);
      },
      [&] { job.expect_status(0, all_wait_for(1, "not_waiting")); });
}

TEST(Status, ARankAtWorkInACallIsRunningIt) {
  ObservedJob job(2);
  job.run(
      [&](int rank) {
        Communicator comm = job.connect(rank);
        const auto slowly = [&](void* total, const void* next, size_t /*count*/) {
          job.sleep_until_released();
          *static_cast<int*>(total) += *static_cast<const int*>(next);
        };
        std::vector<int> value{rank + 3};
        comm.allreduce(value, {.function = slowly});
        EXPECT_EQ(value[0], 7);
      },
      [&] {
        const std::string text = job.expect_status(
            0, [](const Json& status) { return status["states"].back()["state"] == "running"; });
        EXPECT_PRED_FORMAT2(IsSubstring, "running call 2 (allreduce", text);
      });
}

TEST(Status, ShowsTheCommunicatorOfAWaitAmongVeryMany) {
  ObservedJob job(2);
  job.run(
      [&](int rank) {
        Communicator comm = job.connect(rank);
        std::vector<Communicator> groups;
        while (groups.size() < 60) groups.push_back(comm.subgroup({0, 1}));
        // The table sorts the deepest last.
        Communicator inner = groups[0].subgroup({0, 1});
        if (rank == 1) job.sleep_until_released();
        check_a_sum(inner);
      },
      [&] {
        EXPECT_PRED_FORMAT2(IsSubstring, "  62: ranks 0-1", job.expect_status(0, leads_to(1)));
      });
}

TEST(Status, ShowsAFailureAndARankThatHasEnded) {
  ObservedJob job(3);
  job.run(
      [&](int rank) {
        Communicator comm = job.connect(rank);
        comm.barrier();
        if (rank == 1) die();
        expect_error(ErrorCode::peer_lost, {}, [&] { comm.barrier(); });
        job.sleep_until_released();
      },
      [&] {
        job.expect_status(2, [](const Json& status) {
          return status["communicators"][0].contains("error") &&
                 status["states"].back() == Json{{"ranks", {1}}, {"state", "ended"}};
        });
      },
      {1});
}

TEST(Status, WithNoRunningRankOnTheHostSaysSo) {
  ObservedJob job(2);
  job.run(
      [&](int rank) {
        Communicator comm = job.connect(rank);
        (void)raise(SIGSTOP);
        check_a_sum(comm);
      },
      [&] {
        const std::string text = job.expect_status(0, [](const Json& status) {
          return status["states"] == Json{{{"ranks", {0, 1}}, {"state", "stopped"}}};
        });
        EXPECT_PRED_FORMAT2(IsSubstring, "No rank on this host answers", text);
      });
}

TEST(Status, ReachesOtherHostsAndDoesNotWaitForAStoppedRankThere) {
  SKIP_WITHOUT(layout("namespaces"));
  in_child([] {
    const Network network(3);
    ObservedJob job(5);
    job.run(
        [&](int rank) {
          network.enter(rank / 2);
          Communicator comm = job.connect(rank);
          if (rank == 4) (void)raise(SIGSTOP);
          check_a_sum(comm);
        },
        [&] {
          network.enter(0);
          const std::string text = job.expect_status(1, all_wait_for(4, "no_answer"));
          EXPECT_PRED_FORMAT2(IsSubstring, "5 ranks on 3 hosts", text);
          // From here it looks the same as a dead link.
          EXPECT_PRED_FORMAT2(IsSubstring, "rank 4 may be healthy, behind a dead link", text);
        });
  });
}

TEST(Status, OnlyTheSameUserCanAsk) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can become another user";
  ObservedJob job(2);
  job.run(
      [&](int rank) {
        const Communicator comm = job.connect(rank);
        job.sleep_until_released();
      },
      [&] {
        const Address address = status::find_jobs_of(job.pid(0)).begin()->second[0].address();
        in_child([&] {
          ASSERT_EQ(setuid(65534), 0);
          expect_error(ErrorCode::invalid_argument, {"only that user"},
                       [&] { status::find_jobs_of(job.pid(0)); });
          const Descriptor client(socket(AF_UNIX, SOCK_STREAM, 0));
          ASSERT_EQ(connect(client.get(), address.get(), address.length), 0);
          char byte = 0;
          EXPECT_EQ(read(client.get(), &byte, 1), 0);
        });
      });
}

// Clients that never read, hang up at once or send bytes come while the job makes checked calls.
TEST(Status, NamesTheStragglerAndLeavesTheJobAlone) {
  ObservedJob job(3);
  job.run(
      [&](int rank) {
        Communicator comm = job.connect(rank);
        for (std::vector<int> goes_on{1}; goes_on[0] != 0; comm.broadcast(goes_on, 0)) {
          if (rank == 1) std::this_thread::sleep_for(50ms);
          check_a_sum(comm);
          goes_on[0] = job.is_released() ? 0 : 1;
        }
      },
      [&] {
        const Address address = status::find_jobs_of(job.pid(0)).begin()->second[0].address();
        std::vector<Descriptor> idle;
        for (int i = 0; i < 60; ++i) {
          Descriptor client = connect_to(address, Clock::now() + 10s);
          if (i % 3 == 1) send(client.get(), "12345678", 8, MSG_NOSIGNAL);
          if (i % 3 != 0) idle.push_back(std::move(client));
        }
        const auto ask_all = [&] {
          while (true) {
            if (status::Answers answers = job.ask(0); answers.answered.size() == 3) return answers;
          }
        };
        const status::Answers before = ask_all();
        std::this_thread::sleep_for(2s);
        const status::Rates rates = status::find_rates(before, ask_all());
        ASSERT_TRUE(rates.straggler);
        EXPECT_EQ(rates.straggler.value_or(status::Rates::Straggler{}).rank, 1);
        // Each step has two calls, of 12 and 4 bytes.
        const status::Rates::OfGroup& world = rates.groups.begin()->second;
        EXPECT_NEAR(world.bytes_per_second / world.calls_per_second, 8, 1);
      });
}

}  // namespace
}  // namespace tutti::test
