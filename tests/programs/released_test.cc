// What users of the release c140ee3 have must work with this library: the programs that they
// wrote, and the files that the release wrote. tests/released holds both.

#include <algorithm>
#include <fstream>
#include <future>
#include <random>
#include <set>

#include <tutti/tutti.h>
#include <nlohmann/json.hpp>

#include "shell.h"

namespace tutti::test {
namespace {

constexpr const char* kReleasedTable = TUTTI_SOURCE_DIR "/tests/released/table.json";
constexpr const char* kReleasedTrace = TUTTI_SOURCE_DIR "/tests/released/trace.json";

// What the trainer printed with the release's own library.
constexpr const char* kReleasedLosses =
    "step   0  loss 0.13688043\n"
    "step 100  loss 0.01072157\n"
    "step 200  loss 0.00486567\n"
    "step 300  loss 0.00435640\n"
    "step 400  loss 0.00449538\n";

void expect_printed(const std::string& output, std::initializer_list<const char*> phrases) {
  for (const char* words : phrases) EXPECT_PRED_FORMAT2(IsSubstring, words, output);
}

TEST(Released, HostExamples) {
  EXPECT_EQ(output_of("released-allreduce"), "rank 0: 1 ranks, whose numbers add up to 0\n");
  expect_printed(output_of(mpirun(3, "released-allreduce")),
                 {"rank 2: 3 ranks, whose numbers add up to 3"});
  expect_printed(output_of(mpirun(4, "released-collectives")),
                 {"rank 0: average 1.5, after rank 3, largest -2",
                  "rank 3: average 1.5, after rank 2, largest -3"});
  expect_printed(output_of(mpirun(5, "released-with_mpi")), {"rank 3: the odd ranks add up to 4"});
  EXPECT_EQ(output_of(mpirun(3, "released-trainer")), kReleasedLosses);
}

TEST(Released, TheElasticTrainerLosesARankAndReachesTheSameLoss) {
  const std::string losses = kReleasedLosses;
  expect_printed(run(mpirun(4, "--enable-recovery released-elastic_trainer")).output,
                 {"lost rank 0", "going on with 3 ranks", &losses.at(losses.rfind("step"))});
}

bool cmake_is_too_old() { return run("cmake --version | grep -q ' 3[.]2[23][.]'").status == 0; }

TEST(Released, ThePlugInExampleBuildsOnAnInstalledLibrary) {
  if (cmake_is_too_old()) GTEST_SKIP() << "the released examples ask for CMake 3.24";
  expect_printed(installed("cmake -S \"$SOURCE/tests/released/examples/plug_in\" -B build "
                           "-DCMAKE_PREFIX_PATH=$d/prefix; cmake --build build; "
                           "build/plug_in $d 0 2 & a=$!; build/plug_in $d 1 2; wait $a"),
                 {"rank 0: the sum is 3", "rank 1: the sum is 3"});
}

// Building it would compile the whole library, which a test in package_test.cc already does.
TEST(Released, TheFetchedExampleConfigures) {
  if (cmake_is_too_old()) GTEST_SKIP() << "the released examples ask for CMake 3.24";
  elsewhere(
      "cmake -S \"$SOURCE/tests/released/examples/fetched\" -B build -DTUTTI_CUDA=OFF "
      "-DFETCHCONTENT_SOURCE_DIR_TUTTI=\"$SOURCE\"");
}

TEST(Released, TheExampleInC) {
  if (run("command -v released-from_c").status != 0) GTEST_SKIP() << "built without NCCL's header";
  EXPECT_EQ(output_of("released-from_c"), "both have 3 and 3\n");
}

TEST(GpuReleased, Examples) {
  if (!has_gpu()) GTEST_SKIP() << "there is no GPU";
  expect_printed(output_of(mpirun(3, "released-streams")), {"rank 2: the average rank is 1"});
  expect_printed(output_of(mpirun(2, "released-replicas")), {"buffers in all"});
  expect_printed(output_of(mpirun(2, "-x TUTTI_ROUTE=peer released-graph")),
                 {"rank 1: 2 cubed is 8"});
}

TEST(GpuReleased, TheExampleOfChecks) {
  if (!has_gpu()) GTEST_SKIP() << "there is no GPU";
  if (run("command -v released-checks").status != 0)
    GTEST_SKIP() << "built without cuBLAS, cuSPARSE or cuRAND";
  expect_printed(output_of("released-checks"),
                 {"the median is 0.50", "cublasSetStream(nullptr, nullptr) failed at checks.cu:",
                  "(with no handle)", "cusparseSetStream", "cuRAND status", "in Thrust"});
}

// The allreduce of `bytes` of random floats, among `ranks` threads that use TCP. The rounding of
// the sums depends on the order of the additions, so it tells algorithms apart.
std::vector<float> rounded_sums(int ranks, size_t bytes, Config config) {
  config.transport = "tcp";
  const std::string invitation = Communicator::invite();
  std::vector<std::future<std::vector<float>>> sums(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    sums[rank] = std::async(std::launch::async, [&, rank] {
      std::mt19937 random(rank);
      std::vector<float> values(bytes / sizeof(float));
      for (float& value : values) value = std::normal_distribution<float>()(random);
      Communicator comm = Communicator::connect(rank, ranks, invitation, config);
      comm.allreduce(values);
      comm.barrier();
      return values;
    });
  }
  for (int rank = 1; rank < ranks; ++rank) sums[rank].get();
  return sums[0].get();
}

TEST(Released, TheTuningTableLoads) {
  const auto bench = [](int ranks) {
    return output_of(fmt::format("TUTTI_TUNING='{}' tutti-bench all --sizes 8,20K -n 1 --ranks {}",
                                 kReleasedTable, ranks));
  };
  EXPECT_PRED_FORMAT2(testing::IsNotSubstring, "no rule", bench(3));
  EXPECT_PRED_FORMAT2(IsSubstring, "no rule for 2 ranks on 1 host", bench(2));
}

TEST(Released, TheTuningTableChoosesTheAlgorithm) {
  constexpr int kRanks = 5;  // Over TCP, each counts as a host.
  const auto table = nlohmann::json::parse(std::ifstream(kReleasedTable));
  int changed_results = 0;
  for (const auto& rule : table["rules"]) {
    if (rule["hosts"] != kRanks || rule["collective"] != "allreduce") continue;
    const size_t bytes = rule["from_bytes"].get<size_t>() + sizeof(float);
    const std::vector<float> tuned = rounded_sums(kRanks, bytes, {.tuning = kReleasedTable});
    EXPECT_EQ(tuned, rounded_sums(kRanks, bytes, {.algorithm = rule["algorithm"]})) << rule;
    if (tuned != rounded_sums(kRanks, bytes, {})) ++changed_results;
  }
  EXPECT_GT(changed_results, 0) << "no rule made a difference";
}

// The process, phase and name of the events, which two runs of one program have in common.
std::multiset<std::string> outline_of(const std::vector<nlohmann::json>& events) {
  std::multiset<std::string> outline;
  for (const auto& event : events)
    outline.insert(event["pid"].dump() + event["ph"].dump() + event.value("name", ""));
  return outline;
}

TEST(Released, ARunAppendsToTheTraceAndKeepsItsEvents) {
  using Events = std::vector<nlohmann::json>;
  const auto old_events = nlohmann::json::parse(std::ifstream(kReleasedTrace)).get<Events>();
  const std::string text =
      elsewhere(fmt::format("cat '{}' >trace.json; {} >/dev/null; cat trace.json", kReleasedTrace,
                            mpirun(2, "-x TUTTI_TRACE=$d/trace.json released-collectives")));
  ASSERT_TRUE(nlohmann::json::accept(text)) << text;
  const auto events = nlohmann::json::parse(text).get<Events>();
  ASSERT_GT(events.size(), old_events.size());
  const auto first_new = events.begin() + std::ssize(old_events);
  EXPECT_EQ(Events(events.begin(), first_new), old_events);
  // The same program made both runs. The file's first event is no call: it gives the version.
  EXPECT_TRUE(std::ranges::includes(outline_of({first_new, events.end()}),
                                    outline_of({old_events.begin() + 1, old_events.end()})))
      << text;
}

}  // namespace
}  // namespace tutti::test
