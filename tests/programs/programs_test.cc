// The examples, launchers and tools.

#include <fstream>
#include <map>
#include <set>
#include <utility>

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

TEST(Launchers, AnyThatOffersPmix) {
  const std::string bare = "env -u OMPI_COMM_WORLD_RANK -u OMPI_COMM_WORLD_SIZE ";
  for (const std::string variables :
       {"", "PALS_RANKID=$PMIX_RANK", "PMI_RANK=$PMIX_RANK PMI_SIZE=3",
        "JSM_NAMESPACE_RANK=$PMIX_RANK JSM_NAMESPACE_SIZE=3",
        "PMI_RANK=0 PMI_SIZE=1 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"}) {
    expect_launch("mpirun", mpirun(3, "sh -c '" + bare + variables + " example-allreduce'"));
  }
}

TEST(Launchers, PmixWithNoServerSaysWhatToSet) {
  const auto [status, output] = run("PMIX_NAMESPACE=gone PMIX_RANK=1 tutti-bench barrier");
  EXPECT_EQ(status, 1);
  for (const char* words : {"PMIx_Init failed", "TUTTI_RENDEZVOUS", "TUTTI_RANK=$PMIX_RANK"})
    EXPECT_PRED_FORMAT2(IsSubstring, words, output);
}

TEST(Launchers, ASecondProgramInAPmiTaskSaysWhatToSet) {
  if (run("command -v mpiexec.hydra").status != 0) GTEST_SKIP() << "Hydra is not installed";
  const std::string hydra = "mpiexec.hydra -n 3 sh -c 'example-allreduce >/dev/null; ";
  EXPECT_PRED_FORMAT2(IsSubstring, "set TUTTI_RENDEZVOUS",
                      run(hydra + "tutti-bench barrier; true'").output);
  EXPECT_PRED_FORMAT2(IsSubstring, "rank 2: 3 ranks",
                      elsewhere(hydra + "TUTTI_RENDEZVOUS=file://$PWD example-allreduce'"));
}

struct Launcher {
  std::string name;
  std::string compiler;  // Of an MPI that runs under it.
  std::string command;

  friend std::ostream& operator<<(std::ostream& out, const Launcher& launcher) {
    return out << launcher.name;
  }
};

// scripts/test-launchers names others.
std::vector<Launcher> launchers_to_test() {
  // NOLINTBEGIN(concurrency-mt-unsafe)
  const char* compiler = getenv("LAUNCHER_MPICXX");
  const char* command = getenv("LAUNCHER");
  // NOLINTEND(concurrency-mt-unsafe)
  if (compiler != nullptr && command != nullptr) return {{"Given", compiler, command}};
  return {{"OpenMpi", "mpicxx", "mpirun --allow-run-as-root --oversubscribe"},
          {"Hydra", "mpicxx.mpich", "mpiexec.hydra"},
          {"HydraAtAPort", "mpicxx.mpich", "mpiexec.hydra -pmi-port"}};
}

class UnderLauncher : public testing::TestWithParam<Launcher> {
 protected:
  static void TearDownTestSuite() {
    for (const auto& [compiler, path] : std::exchange(starters(), {}))
      std::filesystem::remove(path);
  }
  // The builds of starter.cc, by compiler.
  static std::map<std::string, std::string>& starters() {
    static std::map<std::string, std::string> paths;
    return paths;
  }

  void SetUp() override {
    const std::string& compiler = GetParam().compiler;
    if (run("command -v " + compiler.substr(0, compiler.find(' '))).status != 0)
      GTEST_SKIP() << compiler << " is not installed";
  }

  static std::string starter(const std::string& compiler) {
    const auto [entry, is_new] = starters().emplace(
        compiler,
        testing::TempDir() + fmt::format("tutti-starter-{}-{}", getpid(), starters().size()));
    if (is_new) {
      elsewhere(fmt::format(R"({} -std=c++17 -DOMPI_SKIP_MPICXX -DMPICH_SKIP_MPICXX -o '{}' )"
                            R"("$SOURCE/tests/programs/starter.cc" -I"$SOURCE/include" )"
                            R"("$BIN/../lib/libtutti.so" -Wl,-rpath,"$BIN/../lib")",
                            compiler, entry->second));
    }
    return entry->second;
  }

  // Runs `script` in three tasks, with the starter as $0 and the launcher's rank as $r. The
  // starter has MPI only if the script needs it.
  static std::string command_for(const std::string& script) {
    return fmt::format(
        "TUTTI_TIMEOUT=60s {} -n 3 sh -c 'r=${{PMIX_RANK:-${{PMI_ID:-$PMI_RANK}}}}; {}' '{}'",
        GetParam().command, script,
        starter(script.find("init") != std::string::npos ? GetParam().compiler
                                                         : "c++ -DWITHOUT_MPI"));
  }
  static bool has_pmix() {
    return run(GetParam().command + " -n 1 printenv PMIX_RANK").status == 0;
  }
  static void expect_success(const std::string& script, int last_connect,
                             const std::string& prefix = "") {
    const std::string output = elsewhere(prefix + command_for(script));
    EXPECT_PRED_FORMAT2(testing::IsNotSubstring, "failed", output) << script;
    EXPECT_PRED_FORMAT2(IsSubstring, fmt::format("step {}: rank 2 of 3", last_connect), output);
  }
};

TEST_P(UnderLauncher, ConnectsBeforeAndAfterMpiInit) {
  expect_success("$0 connect connect init connect mpi-connect finalize", 5);
  expect_success("$0 init connect connect finalize", 3);
}

TEST_P(UnderLauncher, AConnectAfterMpiFinalizeWorksOrSaysWhatToSet) {
  const std::string output = output_of(command_for("$0 init finalize connect"));
  if (output.find("step 3: rank 2 of 3") != std::string::npos) return;
  EXPECT_PRED_FORMAT2(IsSubstring, "set TUTTI_RENDEZVOUS", output);
}

TEST_P(UnderLauncher, ConnectsRepeatedlyWithoutMpi) {
  const char* given = getenv("LAUNCHER_CONNECTS");  // NOLINT(concurrency-mt-unsafe)
  const int connects = given != nullptr ? std::stoi(given) : 10;
  expect_success(fmt::format("$0 $(yes connect | head -{})", connects), connects);
}

TEST_P(UnderLauncher, ComesBackToAPreemptedPmixServer) {
  if (!has_pmix()) GTEST_SKIP() << "this launcher has no PMIx server";
  const std::string preempted =
      R"(c++ -shared -fPIC -o preempt.so "$SOURCE/tests/programs/preempt_pmix.cc" -ldl && )"
      "LD_PRELOAD=$PWD/preempt.so ";
  expect_success("LD_PRELOAD= $0 connect connect connect", 3, preempted);
  expect_success("LD_PRELOAD= $0 connect connect init mpi-connect finalize", 4, preempted);
}

TEST_P(UnderLauncher, MayLeaveByUnderscoreExitUnderPmix) {
  if (!has_pmix()) GTEST_SKIP() << "this launcher has no PMIx server";
  expect_success("$0 connect connect connect _exit", 3);
  expect_success("$0 init connect connect finalize _exit", 3);
}

TEST_P(UnderLauncher, AWrapperMayExportRankAndWorldSize) {
  expect_success("RANK=$r WORLD_SIZE=3 $0 connect", 1);
}

TEST_P(UnderLauncher, BlamesNoPunctualRankAndRefusesASecondTry) {
  // Rank 2 never connects, which some launchers count as a failure.
  const std::string output =
      elsewhere(command_for("[ $r = 2 ] || { TUTTI_TIMEOUT=2s $0 connect connect; touch $r; }; "
                            "until [ -e 0 ] && [ -e 1 ]; do sleep 0.1; done") +
                " || true");
  EXPECT_PRED_FORMAT2(IsSubstring, "step 1 failed", output);
  for (const char* blame : {"rank 0", "ranks 0", "rank 1", "ranks 1"})
    EXPECT_PRED_FORMAT2(testing::IsNotSubstring, blame, output);
  EXPECT_PRED_FORMAT2(IsSubstring, "step 2 failed: tutti: an earlier connect", output);
}

INSTANTIATE_TEST_SUITE_P(Launchers, UnderLauncher, testing::ValuesIn(launchers_to_test()),
                         testing::PrintToStringParamName());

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
  EXPECT_EQ(json["rows"].size(), 27);
  for (const auto& row : json["rows"]) {
    EXPECT_EQ(row[row["in_place"].is_null() ? "out_of_place" : "in_place"]["wrong"], 0) << row;
    EXPECT_EQ(row["peers"]["mpi"]["wrong"], 0) << row;
  }
}

TEST(Bench, WarnsOfThreadsUnderALauncher) {
  const std::string command = "tutti-bench barrier --ranks 2 -n 1 --batches 1";
  EXPECT_PRED_FORMAT2(IsSubstring, "each of the launcher's 3 processes is a job of its own",
                      output_of(mpirun(3, command)));
  EXPECT_PRED_FORMAT2(testing::IsNotSubstring, "launcher", output_of("RANK=0 " + command));
}

TEST(Bench, TimesOnlyThePlacementThatIsAskedFor) {
  const std::string file = testing::TempDir() + fmt::format("tutti-placement-{}.json", getpid());
  output_of(
      "tutti-bench allreduce,broadcast --ranks 3 --sizes 12 -n 1 --out-of-place-only --json '" +
      file + "'");
  const auto rows = nlohmann::json::parse(std::ifstream(file))["rows"];
  std::filesystem::remove(file);
  EXPECT_TRUE(rows[0]["in_place"].is_null());
  EXPECT_EQ(rows[0]["out_of_place"]["wrong"], 0);
  EXPECT_EQ(rows[1]["in_place"]["wrong"], 0);  // A broadcast has no other form.
}

TEST(Bench, ChecksEveryTypeAndOperationOnThreads) {
  const std::string table = output_of(
      "tutti-bench allreduce --ranks 5 -d all -o all -b 20K -e 20K -n 1 --batches 1 --registered");
  EXPECT_PRED_FORMAT2(IsSubstring, "f8e5m2 product", table);
  output_of(
      "tutti-bench allreduce,broadcast --ranks 2 --buffers 3 -d half -o avg --sizes 1K -n 1 "
      "--rewrite");
}

TEST(Bench, ChecksCompressionTheNormAndSkewedCountsBesideThePlainCalls) {
  const std::string table = output_of(
      "TUTTI_TRANSPORT=tcp tutti-bench all --ranks 3 -d bf16,f32,i32 --sizes 100K -n 1 --batches 1 "
      "--compression int8 --row-length 577 --skewed --compare plain");
  EXPECT_PRED_FORMAT2(IsSubstring, "compresses to int8", table);
  EXPECT_PRED_FORMAT2(IsSubstring, "geometric mean", table);
  EXPECT_PRED_FORMAT2(IsSubstring, "# allgather",
                      output_of("tutti-bench all_gather --ranks 2 --sizes 64 -n 1 --batches 1"));
  EXPECT_PRED_FORMAT2(IsSubstring, "nothing was timed",
                      run("tutti-bench allreduce_rms_norm -d i32").output);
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
           {"allreduce --in-place-only --out-of-place-only", "excludes"},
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
  EXPECT_PRED_FORMAT2(IsSubstring, "with hwloc 2.", run("tutti-info --topology /dev/null").output);
  const std::string checked = run("env CUDA_VISIBLE_DEVICES= tutti-info --check").output;
  EXPECT_TRUE(checked.find("no GPU") != std::string::npos ||
              checked.find("needs a build with CUDA") != std::string::npos)
      << checked;
}

}  // namespace
}  // namespace tutti::test
