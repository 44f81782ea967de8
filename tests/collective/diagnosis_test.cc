// Feeds made-up status reports to the diagnosis, and checks whom it blames.

#include "collective/health/diagnosis.h"

#include <gtest/gtest.h>

#include "collective/health/health.h"

namespace tutti::test {
namespace {

using testing::IsSubstring;

// A group of the job's ranks 1, 3 and 5, as rank 1 sees it.
class Diagnosis : public testing::Test {
 protected:
  // All ranks are in call `latest`. At call `mismatched`, rank 3 alone called barrier.
  void answer_all(uint64_t latest, uint64_t mismatched, bool on_device = false) {
    for (const int rank : members_.job_ranks()) {
      Call call{rank == 3 ? Collective::barrier : Collective::allreduce};
      call.on_device = on_device;
      call.sequence = mismatched;
      call.signature = call.signature_after(0);
      answers_[rank] = {{rank}, std::make_shared<History>(History{latest, {call}})};
    }
  }
  void answer(int rank, uint64_t latest, int waits_for = Report::kNobody) {
    answers_[rank] = {{rank, waits_for, 5000},
                      rank % 2 == 1 ? std::make_shared<History>(History{latest}) : nullptr};
  }
  JobStatus status() const {
    return {{job_, members_}, answers_, close_records_, {}, {1, 2, 3, 4, 5}};
  }
  // Explains a wait of 5 s in call 4, for the group's rank `peer`.
  Failure explain(int peer) const {
    return explain_delay(status(), {.sequence = 4, .peer = peer, .last_seen = Deadline(5s)});
  }

  JobView job_{1, std::make_shared<JobLayout>(
                      JobLayout{std::vector<std::string>(6, "here"), std::vector<int>(6)})};
  Membership members_{{1, 3, 5}, 6};
  std::map<int, RankStatus> answers_;
  std::vector<CloseRecord> close_records_;
};

// The sequence number comes off the wire, so it may have any value.
TEST_F(Diagnosis, LooksAtTheLastCallsAloneWhateverTheirNumber) {
  for (const uint64_t latest : {uint64_t{1}, History::kCalls, History::kCalls + 1, UINT64_MAX}) {
    for (uint64_t back = 0; back <= std::min(latest, History::kCalls); ++back) {
      const uint64_t mismatched = latest - back;
      answer_all(latest, mismatched);
      const auto failure = find_disagreement(status(), latest);
      ASSERT_EQ(failure.has_value(), mismatched > 0 && back < History::kCalls)
          << mismatched << " of " << latest;
      if (!failure) continue;
      EXPECT_EQ(failure->culprits.list(), std::vector{3});
      EXPECT_PRED_FORMAT2(IsSubstring, fmt::format("on call {}:", mismatched), failure->message);
    }
  }
}

TEST_F(Diagnosis, BlamesAStreamOnlyInADeviceCall) {
  for (const bool on_device : {false, true}) {
    answer_all(4, 4, on_device);
    EXPECT_EQ(explain(2).culprits.list(), std::vector{5});
    EXPECT_PRED_FORMAT2(IsSubstring, on_device ? "its stream" : "slow in it", explain(2).message);
  }
}

TEST_F(Diagnosis, ARankThatHasNotAnsweredIsGuiltyOnlyIfItIsAwaited) {
  answer(1, 4, 3);
  answer(3, 3);
  EXPECT_EQ(explain(1).culprits.list(), std::vector{3});
  EXPECT_EQ(explain(1).suspects.list(), (std::vector{3, 5}));
  answer(3, 4, 5);
  EXPECT_EQ(explain(1).culprits.list(), std::vector{5});
}

TEST_F(Diagnosis, FollowsWaitsOutOfTheGroup) {
  answer(1, 4, 3);
  answer(3, 3, 2);
  answer(5, 4, 3);
  answer(2, 0, 4);
  answer(4, 0);
  const Error error = members_.localise(explain(1));
  EXPECT_EQ(error.job_ranks(), std::vector{4});
  EXPECT_TRUE(error.ranks().empty());
  EXPECT_PRED_FORMAT2(IsSubstring, "rank 4 of the job", error.what());
  answer(4, 0, 1);
  EXPECT_PRED_FORMAT2(IsSubstring,
                      "not yet in this call, and waiting too: the ranks wait for each other",
                      explain(1).message);
}

TEST_F(Diagnosis, WaitsThatLeadNowhereLeaveTheStoppedRank) {
  for (const int waits_for : {1, Report::kAnybody}) {
    answer(1, 4, 3);
    answer(3, 4, waits_for);
    answer(5, 4, 3);
    answer(2, 0);
    EXPECT_EQ(explain(1).culprits.list(), std::vector{4});
  }
}

// Between hosts, unblocking one stage of a call lets its stream run on into the next stage.
TEST(WatchedWaits, AllWarnTheirPeersBeforeAnyUnblocks) {
  struct Logger final : WatchedWait {
    Logger(const Health& health, std::string& log) : health(health), log(log) {}
    void warn_peers() override { log += health.failed() ? '!' : 'w'; }
    void unblock() override { log += health.failed() ? 'r' : '!'; }
    const Health& health;
    std::string& log;
  };
  std::string log;
  Health health(1, Membership::whole_job(2), 1s, false);
  Logger first(health, log);
  Logger second(health, log);
  health.attach(&first);
  health.attach(&second);
  health.fail(Error(ErrorCode::aborted, "aborted"));
  EXPECT_EQ(log, "wwrr");
}

TEST(WatchedWaits, NoneUnblocksWhileTheHostSendsAChunk) {
  struct Counter final : WatchedWait {
    void unblock() override { ++unblocks; }
    int unblocks = 0;
  } counter;
  Health health(1, Membership::whole_job(2), 1s, false);
  const WaitRegistration registration(health, counter);
  {
    const UnblockHold hold(health);
    health.fail(Error(ErrorCode::aborted, "aborted"));
    std::vector<Stall> stalls;
    health.find_stalls(Clock::now(), stalls);
    EXPECT_THROW(UnblockHold{health}, Error);
    EXPECT_EQ(counter.unblocks, 0);
  }
  EXPECT_EQ(counter.unblocks, 1);
}

}  // namespace
}  // namespace tutti::test
