// Counters, the flight recorder and traces.

#include <csignal>
#include <fstream>
#include <thread>

#include <nlohmann/json.hpp>

#include "tests/support/checks.h"

namespace tutti::test {
namespace {

TEST(Counters, ShowTheStraggler) {
  run_ranks(layout("memory"), 4, [](Communicator& comm) {
    std::vector<float> values(100);
    std::vector<float> all(400);
    for (int i = 0; i < 10; ++i) {
      if (comm.rank() == 2) std::this_thread::sleep_for(50ms);
      comm.allreduce(values);
    }
    comm.allgather(values, all);
    const Counters counters = comm.counters();
    EXPECT_EQ(std::pair(counters.calls, counters.bytes), (std::pair<uint64_t, uint64_t>(11, 5600)));
    if (comm.rank() == 2) return;
    EXPECT_EQ(
        std::max_element(counters.waited.begin(), counters.waited.end()) - counters.waited.begin(),
        2);
    EXPECT_GT(counters.waited[2], 250ms);
  });
}

TEST(Counters, CountMessagesAndSampleTheirWaits) {
  run_ranks(layout("memory"), 2, [](Communicator& comm) {
    std::vector<int> values(3);
    if (comm.rank() == 0) std::this_thread::sleep_for(600ms);
    comm.rank() == 0 ? comm.send(values, 1) : comm.recv(values, 0);
    const Counters counters = comm.counters();
    EXPECT_EQ(std::pair(counters.calls, counters.bytes), (std::pair<uint64_t, uint64_t>(1, 12)));
    if (comm.rank() == 1) {
      EXPECT_GT(counters.waited[0], 200ms);
    }
  });
}

TEST(Recorder, ShowsBothSidesOfAMessageThatNeverCame) {
  run_ranks(layout("memory"), 2, [](Communicator& world) {
    Communicator comm = world.split(0);
    std::vector<int> values(3);
    if (comm.rank() == 0) comm.send(values, 1, {.tag = 4});
    world.barrier();
    if (comm.rank() == 1) {
      expect_error(ErrorCode::timeout,
                   {"recv i32 x 3 from rank 0, tag 5", "send i32 x 3 to rank 1, tag 4"},
                   [&] { comm.recv(values, 0, {.timeout = 200ms, .tag = 5}); });
    }
    world.barrier();
  });
}

class Traces : public testing::Test {
 protected:
  TestLayout traced() const {
    TestLayout result = layout("memory_processes");
    result.config.trace = path_;
    return result;
  }
  size_t count(const nlohmann::json& wanted) const {
    const auto events = nlohmann::json::parse(std::ifstream(path_));
    EXPECT_EQ(events[0]["args"]["version"], 1);
    return std::count_if(events.begin(), events.end(), [&](nlohmann::json event) {
      const nlohmann::json before = event;
      event.merge_patch(wanted);
      return event == before;
    });
  }

  TemporaryDirectory directory_;
  std::string path_ = directory_.path() / "a \"trace\".json";
};

TEST_F(Traces, HoldEveryRanksCallsAndKeepAnEarlierJobs) {
  for (const size_t jobs : {1, 2}) {
    run_ranks(traced(), 3, [](Communicator& comm) {
      std::vector<int> values(7);
      for (int i = 0; i < 500; ++i) comm.allreduce(values);
      if (comm.rank() < 2) comm.rank() == 0 ? comm.send(values, 1) : comm.recv(values, 0);
    });
    EXPECT_EQ(count({{"name", "allreduce"}, {"pid", 3}}), 500 * jobs);
    EXPECT_EQ(count({{"args", {{"call", "call 2 (allreduce: i32 x 7, sum)"}}}}), 3 * jobs);
    EXPECT_EQ(count({{"name", "send"}}), jobs);
    EXPECT_EQ(count({{"ph", "B"}}), count({{"ph", "E"}}));
    std::ofstream(path_, std::ios::app) << R"(,{"ph":"B","cut sh)";
  }
}

TEST_F(Traces, ShowTheCallThatARankDiedIn) {
  run_ranks(traced(), 2,
            [](Communicator& comm) {
              const std::jthread killer([&] {
                std::this_thread::sleep_for(1s);
                if (comm.rank() == 1) (void)raise(SIGKILL);
              });
              std::vector<int> values(1);
              EXPECT_THROW(comm.recv(values, 1 - comm.rank()), Error);
            },
            {}, {1});
  EXPECT_EQ(count({{"name", "recv"}, {"pid", 2}}), 1);
  EXPECT_EQ(count({{"ph", "E"}, {"pid", 2}}), 0);
}

TEST_F(Traces, KeepTheUsersTextAsText) {
  const std::string text = "\"}\n]\\\xff";
  run_ranks(traced(), 2, [&](Communicator& comm) {
    std::vector<int> values(1);
    const auto reduce = [&](void*, const void*, size_t) { throw std::runtime_error(text); };
    if (comm.rank() == 0) {
      EXPECT_THROW(comm.reduce(values, values, 0, {.function = reduce}), Error);
    } else
      comm.reduce(values, values, 0, {.function = reduce});
  });
  EXPECT_EQ(count({{"args", {{"error", "tutti: \"}\n]\\\uFFFD"}}}, {"pid", 1}}), 1);
}

TEST_F(Traces, AnotherFileIsRefusedAndKept) {
  std::ofstream(path_) << "results";
  for (const std::string& path : {path_, path_ + "/below"}) {
    expect_error(ErrorCode::invalid_argument, {"TUTTI_TRACE", "trace\".json"},
                 [&] { Communicator::from_environment({.trace = path}); });
  }
  EXPECT_EQ(std::filesystem::file_size(path_), 7);
  Communicator::from_environment({.trace = directory_.path()}).barrier();
  path_ = directory_.path() / "tutti-trace.json";
  EXPECT_EQ(count({{"name", "barrier"}}), 1);
}

}  // namespace
}  // namespace tutti::test
