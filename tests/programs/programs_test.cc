// The examples, launchers and tools.

#include <fstream>
#include <set>

#include <nlohmann/json.hpp>

#include "shell.h"

namespace tutti::test {
namespace {

TEST(Examples, AllreduceRunsAloneUnderMpirunAndFromVariables) {
  EXPECT_EQ(output_of("example-allreduce"), "rank 0: 1 ranks, whose numbers add up to 0\n");
  EXPECT_PRED_FORMAT2(IsSubstring, "rank 4: 5 ranks, whose numbers add up to 10",
                      output_of(mpirun(5, "example-allreduce")));
  EXPECT_PRED_FORMAT2(IsSubstring, "rank 1: 2 ranks, whose numbers add up to 1",
                      output_of("d=$(mktemp -d); export TUTTI_SIZE=2 TUTTI_RENDEZVOUS=file://$d; "
                                "TUTTI_RANK=0 example-allreduce & "
                                "TUTTI_RANK=1 example-allreduce && wait $! && rm -r $d"));
}

TEST(Examples, TheTrainerLearnsTheSameOnAnyNumberOfRanks) {
  const std::string alone = output_of("example-trainer");
  const auto loss = [&](size_t at) { return std::stod(alone.substr(at + 5)); };
  EXPECT_LT(loss(alone.rfind("loss ")), loss(alone.find("loss ")) / 10);
  for (const int ranks : {3, 4}) EXPECT_EQ(output_of(mpirun(ranks, "example-trainer")), alone);
}

TEST(Examples, TheElasticTrainerLosesARankAndReachesTheSameLoss) {
  const std::string alone = output_of("example-trainer");
  const std::string hydra =
      R"(mpiexec.hydra -disable-auto-cleanup -n 4 sh -c 'trap "" USR1; example-elastic_trainer; exit')";
  for (const std::string& command :
       {mpirun(4, "--enable-recovery example-elastic_trainer"), hydra}) {
    const std::string output = run(command).output;
    for (const std::string& words :
         {std::string("lost rank 0"), std::string("going on with 3 ranks"),
          alone.substr(alone.rfind("step"))})
      EXPECT_PRED_FORMAT2(IsSubstring, words, output);
  }
}

TEST(Bench, TimesFailures) {
  EXPECT_PRED_FORMAT2(IsSubstring, "shrink after the kill",
                      output_of("tutti-bench --failures --ranks 3 --batches 1"));
}

TEST(Examples, Collectives) {
  EXPECT_PRED_FORMAT2(IsSubstring, "rank 0: average 1.5, after rank 3, largest -2",
                      output_of(mpirun(4, "example-collectives")));
}

TEST(Examples, WithMpi) {
  EXPECT_PRED_FORMAT2(IsSubstring, "rank 3: the odd ranks add up to 4",
                      output_of(mpirun(5, "example-with_mpi")));
}

// Each command starts three ranks.
void expect_launch(const std::string& launcher, const std::string& command) {
  if (run("command -v " + launcher).status != 0) GTEST_SKIP() << launcher << " is not installed";
  EXPECT_PRED_FORMAT2(IsSubstring, "rank 2: 3 ranks, whose numbers add up to 3",
                      output_of(command));
}

TEST(Launchers, Hydra) { expect_launch("mpiexec.hydra", "mpiexec.hydra -n 3 example-allreduce"); }

TEST(Launchers, Torchrun) {
  expect_launch("torchrun",
                "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 3 --no-python "
                "example-allreduce");
}

TEST(Launchers, TheVariablesOfSrunOnOneNode) {
  expect_launch(
      "sh",
      "export SLURM_JOB_ID=$$ SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NUM_NODES=1; "
      "for r in 0 1 2; do SLURM_PROCID=$r example-allreduce & done; wait");
  EXPECT_PRED_FORMAT2(IsSubstring, "1 ranks",
                      output_of("SLURM_PROCID=0 SLURM_NTASKS=4 example-allreduce"));
}

TEST(Launchers, OneWithNoRendezvousSaysWhatToSet) {
  for (const char* variables : {"RANK=0 WORLD_SIZE=2", "PMI_RANK=1 PMI_SIZE=2",
                                "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2"}) {
    EXPECT_PRED_FORMAT2(IsSubstring, "set TUTTI_RENDEZVOUS",
                        run(fmt::format("{} tutti-bench barrier", variables)).output);
  }
}

TEST(GpuExamples, Run) {
  if (!has_gpu()) GTEST_SKIP() << "there is no GPU";
  EXPECT_PRED_FORMAT2(IsSubstring, "rank 2: the average rank is 1",
                      output_of(mpirun(3, "example-streams")));
  EXPECT_PRED_FORMAT2(IsSubstring, "buffers in all", output_of(mpirun(2, "example-replicas")));
  EXPECT_PRED_FORMAT2(IsSubstring, "rank 1: 2 cubed is 8",
                      output_of(mpirun(2, "-x TUTTI_ROUTE=peer example-graph")));
  const std::string checks = output_of("example-checks");
  for (const char* words :
       {"the median is 0.50", "cublasSetStream(nullptr, nullptr) failed at checks.cu:",
        "(with no handle)", "cusparseSetStream", "cuRAND status", "in Thrust"}) {
    EXPECT_PRED_FORMAT2(IsSubstring, words, checks);
  }
}

TEST(Differential, AgreesWithMpi) {
  for (const int ranks : {2, 3, 5})
    EXPECT_PRED_FORMAT2(IsSubstring, "PASSED", output_of(mpirun(ranks, "tutti-mpi-test")));
  EXPECT_PRED_FORMAT2(IsSubstring, "PASSED",
                      output_of(mpirun(3, "-x TUTTI_TRANSPORT=tcp tutti-mpi-test")));
}

TEST(Bench, ChecksEveryCollectiveBesideMpiAndWritesJson) {
  const std::string file = testing::TempDir() + fmt::format("tutti \"bench\" {}.json", getpid());
  output_of(mpirun(
      3,
      "tutti-bench all --sizes 12,100K -n 2 --batches 1 -r 2 --compare mpi --json '" + file + "'"));
  const auto json = nlohmann::json::parse(std::ifstream(file));
  std::filesystem::remove(file);
  EXPECT_EQ(json["version"], 1);
  EXPECT_EQ(json["rows"].size(), 23);
  for (const auto& row : json["rows"]) {
    EXPECT_EQ(row[row["in_place"].is_null() ? "out_of_place" : "in_place"]["wrong"], 0) << row;
    EXPECT_EQ(row["peers"]["mpi"]["wrong"], 0) << row;
  }
}

TEST(Bench, ChecksEveryTypeAndOperationOnThreads) {
  const std::string table = output_of(
      "tutti-bench allreduce --ranks 5 -d all -o all -b 20K -e 20K -n 1 --batches 1 --registered");
  EXPECT_PRED_FORMAT2(IsSubstring, "f8e5m2 product", table);
  output_of(
      "tutti-bench allreduce,broadcast --ranks 2 --buffers 3 -d half -o avg --sizes 1K -n 1 "
      "--rewrite");
}

// Ranks may differ in their number of buffers, but the benchmark's expected sums assume they do
// not.
TEST(Bench, FailsOnAWrongValue) {
  const auto [status, output] =
      run(mpirun(1,
                 "tutti-bench allreduce --sizes 1K -n 1 --buffers 2 : -np 1 tutti-bench allreduce "
                 "--sizes 1K -n 1 --buffers 3"));
  EXPECT_EQ(status, 1);
  EXPECT_PRED_FORMAT2(IsSubstring, "some results were wrong", output);
}

TEST(Bench, SimulatesSixteenThousandRanksAndSaysSo) {
  const std::string table =
      output_of("tutti-bench allreduce,allgather --simulate --ranks 16384 --sizes 64K,1G");
  EXPECT_PRED_FORMAT2(IsSubstring, "SIMULATION", table);
  // Each rank sends the other half of 1 MiB twice, at 1 byte a nanosecond, and then it travels.
  const std::string two = output_of(
      "TUTTI_ALGORITHM=ring tutti-bench allreduce --simulate --ranks 2 --sizes 1M --latency 1000 "
      "--bandwidth 8");
  EXPECT_NEAR(std::stod(two.substr(two.rfind("ring") + 4)), 2 * 1000 + 1049, 60) << two;
}

TEST(Bench, TimesSingleCalls) {
  EXPECT_PRED_FORMAT2(IsSubstring, "99th percentile",
                      output_of("tutti-bench allreduce --ranks 2 --sizes 8 --one-by-one"));
}

TEST(Bench, TuningAddsToATableThatJobsThenReadAndKeepsADamagedOne) {
  const std::string file = testing::TempDir() + fmt::format("tutti table {}.json", getpid());
  const std::string tune =
      fmt::format("tutti-bench all --sizes 8,20K -n 2 --batches 1 --tune '{}'", file);
  output_of(mpirun(3, tune));
  output_of("TUTTI_TRANSPORT=tcp " + tune + " --ranks 2");
  const auto table = nlohmann::json::parse(std::ifstream(file));
  std::set<std::string> subjects;
  for (const auto& rule : table["rules"])
    subjects.insert(rule["ranks"].dump() + rule["hosts"].dump() + rule["collective"].dump());
  EXPECT_EQ(subjects.size(), 16);
  EXPECT_TRUE(subjects.contains(R"(22"allreduce")"));

  const auto with_table = [&](int ranks) {
    return output_of(
        fmt::format("TUTTI_TUNING='{}' tutti-bench all -n 1 -e 64K -f 8 --ranks {}", file, ranks));
  };
  EXPECT_PRED_FORMAT2(testing::IsNotSubstring, "no rule", with_table(3));
  EXPECT_PRED_FORMAT2(IsSubstring, "no rule for 2 ranks on 1 host", with_table(2));

  std::filesystem::resize_file(file, 100);
  EXPECT_PRED_FORMAT2(IsSubstring, "not JSON", run(tune + " --ranks 2").output);
  EXPECT_EQ(std::filesystem::file_size(file), 100);
  std::filesystem::remove(file);
}

TEST(Bench, ReportsStartUp) {
  EXPECT_PRED_FORMAT2(IsSubstring, "3 ranks: connect",
                      output_of(mpirun(3, "tutti-bench --start-up")));
}

TEST(Bench, RefusesBadFlags) {
  for (const auto& [flags, words] : std::vector<std::pair<std::string, std::string>>{
           {"allgreduce", "allgreduce"},
           {"allreduce -b 2M -e 1M", "-b"},
           {"allreduce -d f33", "f33"},
           {"allreduce --simulate --ranks 16385", "16384"},
           {"allreduce --latency 5", "--simulate"},
           {"sendrecv --simulate --ranks 4", "no schedule"},
           {"allreduce -b lots", "lots"},
           {"allreduce --ranks 2 --compare mpi", "needs mpirun"},
           {"--tune /no/such/file --ranks 2", "cannot write"},
           {"barrier --tune table --ranks 2", "no choices"},
           {"broadcast -r 3", "root is 3"},
           {"allreduce --json /no/such/file", "cannot write"}}) {
    const auto [status, output] = run("tutti-bench " + flags);
    EXPECT_NE(status, 0) << flags;
    EXPECT_PRED_FORMAT2(IsSubstring, words, output);
  }
}

TEST(Info, DescribesThisHostAndRefusesWhatIsNotThere) {
  EXPECT_PRED_FORMAT2(IsSubstring, "memory: the ranks share memory", output_of("tutti-info"));
  output_of("tutti-info --closest-to lo");
  EXPECT_PRED_FORMAT2(IsSubstring, "lo", run("tutti-info --closest-to nonesuch0").output);
  EXPECT_PRED_FORMAT2(IsSubstring, "cannot read", run("tutti-info --topology /dev/null").output);
}

}  // namespace
}  // namespace tutti::test
