// tutti-status from the command line. tests/tools has the cases of stuck jobs.

#include <nlohmann/json.hpp>

#include "shell.h"

namespace tutti::test {
namespace {

// Runs `commands` beside a job of three ranks that goes on for ever, with their PIDs in $p0 to $p2.
std::string beside_a_job(const std::string& commands) {
  return elsewhere(R"(
    for rank in 0 1 2; do
      TUTTI_RANK=$rank TUTTI_SIZE=3 TUTTI_RENDEZVOUS=file://$d \
        tutti-bench allreduce --sizes 1K --iters 1000000000 >/dev/null 2>&1 &
      eval p$rank=$!
    done
    trap 'kill -9 $p0 $p1 $p2 2>/dev/null || true; rm -rf $d' EXIT
    until tutti-status $p0 2>&1 | grep -q allreduce; do sleep 0.1; done
  )" + commands);
}

TEST(StatusProgram, ListsAJobAndNamesItsStoppedRank) {
  const std::string output = beside_a_job(R"sh(
    tutti-status | grep "3 ranks, ranks 0-2 here. Rank 0 is pid $p0, \"tutti-bench allreduce"
    tutti-status --json | grep -q "{\"rank\":2,\"pid\":$p2}"
    kill -STOP $p1
    until tutti-status $p1 | grep "The waits lead to rank 1 (.*, pid $p1)"; do sleep 0.1; done
    tutti-status --json $p1
  )sh");
  const auto status = nlohmann::json::parse(output.substr(output.find("\n{")));
  EXPECT_EQ(status["version"], 1);
  EXPECT_EQ(status["jobs"][0]["waits_lead_to"], nlohmann::json{1});
}

TEST(StatusProgram, WatchesUntilTheJobEnds) {
  const std::string output = beside_a_job(R"(
    tutti-status --watch --interval 0.2 $p2 >seen &
    watcher=$!
    until grep calls/s seen; do sleep 0.1; done
    kill -9 $p0 $p1 $p2
    wait $watcher
  )");
  EXPECT_PRED_FORMAT2(IsSubstring, "1: ranks 0-2", output);
}

TEST(StatusProgram, SaysWhyItCannotAsk) {
  for (const auto& [arguments, words] : {std::pair("$$", "is not a rank"),
                                         {"2147483647", "there is no process"},
                                         {"02000000000", "there is no process 2000000000"},
                                         {"trainer", "PID"},
                                         {"--watch", "requires PID"}}) {
    const Outcome outcome = run(fmt::format("tutti-status {}", arguments));
    EXPECT_NE(outcome.status, 0) << arguments;
    EXPECT_PRED_FORMAT2(IsSubstring, words, outcome.output);
  }
}

}  // namespace
}  // namespace tutti::test
