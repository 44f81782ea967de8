// What tutti makes of launchers' variables, and which launches may join each other.

#include "transport/rendezvous/launcher.h"

#include <sstream>
#include <thread>

#include "tests/support/checks.h"

namespace tutti::test {
namespace {

// Takes "A=1 B=2".
void set_variables(const std::string& assignments) {
  std::istringstream words(assignments);
  for (std::string word; words >> word;)
    set_variable(word.substr(0, word.find('=')).c_str(), word.substr(word.find('=') + 1));
}

TEST(LauncherVariables, HalfOfAPlaceIsAnError) {
  for (const char* variables :
       {"RANK=0", "RANK=3", "WORLD_SIZE=4", "PMI_RANK=0", "PMI_SIZE=2", "OMPI_COMM_WORLD_RANK=1",
        "PALS_RANKID=0", "PALS_RANKID=0 SLURM_PROCID=0 SLURM_NTASKS=2", "ALPS_APP_PE=2",
        "JSM_NAMESPACE_RANK=0", "FLUX_TASK_RANK=1", "PMIX_RANK=1", "SLURM_PROCID=1",
        "SLURM_PROCID=0 SLURM_STEP_ID=0 SLURM_NTASKS=2",
        "RANK=1 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"}) {
    SCOPED_TRACE(variables);
    in_child([&] {
      set_variables(variables);
      expect_error(ErrorCode::invalid_argument, {"set TUTTI_RANK, TUTTI_SIZE and TUTTI_RENDEZVOUS"},
                   [] { Communicator::from_environment(); });
      set_variables("TUTTI_RANK=0 TUTTI_SIZE=1");
      EXPECT_EQ(Communicator::from_environment().size(), 1);
    });
  }
}

TEST(LauncherVariables, APlainProcessIsQuietlyAlone) {
  for (const char* variables :
       {"", "RANK=captain", "WORLD_SIZE=1", "LOCAL_RANK=0", "RANK=0 WORLD_SIZE=1",
        "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4", "PMI_RANK=0 PMI_SIZE=1 PALS_RANKID=0",
        "PMI_RANK=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1",
        "OMPI_MCA_ess=singleton PMIX_RANK=0 PMIX_NAMESPACE=1486028801"}) {
    SCOPED_TRACE(variables);
    in_child([&] {
      set_variables(variables);
      testing::internal::CaptureStderr();
      EXPECT_EQ(Communicator::from_environment().size(), 1);
      EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
    });
  }
}

TEST(LauncherVariables, ALoneRankInsideALargerLaunchWarns) {
  in_child([] {
    set_variables("RANK=0 WORLD_SIZE=1 OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3");
    testing::internal::CaptureStderr();
    EXPECT_EQ(Communicator::from_environment().size(), 1);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "although OMPI_COMM_WORLD_RANK is 2",
                        testing::internal::GetCapturedStderr());
  });
}

TEST(LauncherVariables, ARendezvousWithNoRankWarns) {
  in_child([] {
    set_variables("TUTTI_RENDEZVOUS=file:///unused TUTTI_RANK= TUTTI_SIZE=");
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "runs alone, although TUTTI_RENDEZVOUS is set",
                        logged_by([] { EXPECT_EQ(Communicator::from_environment().size(), 1); }));
  });
}

TEST(LauncherVariables, AWrapperOrAPluginOnOneSlurmNode) {
  for (const char* extra : {"RANK={0} WORLD_SIZE=3", "TUTTI_RANK={0} TUTTI_SIZE=3", "RANK={0}",
                            "PMI_RANK={0} PMI_SIZE=3 PALS_RANKID={0}"}) {
    const pid_t job = getpid();
    in_processes(3, [&](int rank) {
      set_variables(fmt::format(fmt::runtime(extra), rank));
      set_variables(fmt::format(
          "SLURM_JOB_ID={} SLURM_PROCID={} SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NUM_NODES=1", job,
          rank));
      Communicator comm = Communicator::from_environment({.timeout = 60s});
      EXPECT_EQ(comm.size(), 3);
      expect_working(std::move(comm));
    });
  }
}

TEST(LauncherVariables, AnOuterLauncherOfAnotherJobIsNoRendezvous) {
  in_child([] {
    set_variables(
        "RANK=0 WORLD_SIZE=4 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1");
    expect_error(ErrorCode::invalid_argument, {"WORLD_SIZE is 4", "set TUTTI_RENDEZVOUS"},
                 launch_info_from_environment);
  });
}

// The variables of three ranks, with {0} for the rank.
constexpr const char* kSlurm = "SLURM_PROCID={0} SLURM_STEP_NUM_TASKS=3 SLURM_JOB_ID=12 ";
constexpr const char* kTorchrun = "RANK={0} WORLD_SIZE=3 TORCHELASTIC_RUN_ID=none ";
constexpr const char* kMpirun = "OMPI_COMM_WORLD_RANK={0} OMPI_COMM_WORLD_SIZE=3 ";

class Launches : public testing::TestWithParam<std::string> {
 protected:
  Communicator connect(const std::string& variables, int rank, milliseconds timeout = 60s) const {
    set_variables(fmt::format(fmt::runtime(variables), rank));
    set_variable("TUTTI_RENDEZVOUS", url_);
    return Communicator::from_environment({.timeout = timeout});
  }
  void signal(const char* name) const { std::filesystem::create_directory(signals_.path() / name); }
  void await(const char* name) const {
    while (!exists(signals_.path() / name)) std::this_thread::sleep_for(5ms);
  }

  TemporaryDirectory directory_;
  TemporaryDirectory signals_;
  std::string url_ =
      GetParam() == "file" ? directory_.url() : fmt::format("tcp://127.0.0.1:{}", free_port());
};

TEST_P(Launches, ARankOfAnEarlierOneIsRefusedAndDoesNoHarm) {
  const std::vector<std::array<std::string, 4>> cases{
      {kSlurm, "SLURM_JOB_ID=9 SLURM_STEP_ID=5", "SLURM_STEP_ID=0", "step 9.5"},
      {kSlurm, "SLURM_STEP_ID=0", "SLURM_STEP_ID=1 RANK={0} WORLD_SIZE=3", "step 12.0"},
      {kSlurm, "SLURM_STEP_ID=3", "SLURM_STEP_ID=0 SLURM_RESTART_COUNT=1", "restart 0"},
      {kTorchrun, "TORCHELASTIC_RESTART_COUNT=1", "TORCHELASTIC_RESTART_COUNT=2", "restart 1"}};
  for (const auto& words : cases) {
    in_processes(4, [&](int process) {
      if (process == 3) {
        expect_error(ErrorCode::mismatch, {"rank 1 is from", words[3], "TUTTI_RANK"},
                     [&] { connect(words[0] + words[1], 1); });
        return signal(words[3].c_str());
      }
      if (process == 1) await(words[3].c_str());
      expect_working(connect(words[0] + words[2], process));
    });
  }
}

// With no order between them, a store cannot tell another launch from one that has ended.
TEST_P(Launches, ARankOfAnUnrelatedOneIsRefused) {
  in_processes(4, [&](int process) {
    if (process == 3) {
      while (GetParam() == "file" && is_empty(directory_.path())) std::this_thread::sleep_for(5ms);
      expect_error(GetParam() == "file" ? ErrorCode::timeout : ErrorCode::mismatch,
                   {"\"old\"", "\"new\""}, [&] {
                     connect(std::string(kMpirun) + "PMIX_NAMESPACE=old", 1,
                             GetParam() == "file" ? 500ms : 60s);
                   });
      return signal("refused");
    }
    if (process == 1) await("refused");
    expect_working(connect(std::string(kMpirun) + "PMIX_NAMESPACE=new", process));
  });
}

TEST_P(Launches, ANewOneMayHaveLowerNumbersThanOneThatHasEnded) {
  for (const char* restarts : {"2", "0"}) {
    in_processes(3, [&](int rank) {
      if (rank == 0) std::this_thread::sleep_for(200ms);
      if (rank == 2 && restarts[0] == '2') std::this_thread::sleep_for(1s);
      expect_working(
          connect(std::string(kTorchrun) + "TORCHELASTIC_RESTART_COUNT=" + restarts, rank));
    });
  }
}

TEST_P(Launches, TorchrunsAgentsMayCountDifferentRestarts) {
  in_processes(3, [&](int rank) {
    expect_working(
        connect(std::string(kTorchrun) + "GROUP_RANK={0} TORCHELASTIC_RESTART_COUNT={0}", rank));
  });
}

TEST_P(Launches, RanksThatTheUserNumbersMayComeFromAny) {
  for (const int replaced : {0, 2}) {
    in_processes(3, [&](int rank) {
      const char* own = rank == replaced ? "SLURM_STEP_ID=1 TUTTI_RANK={0} TUTTI_SIZE=3" : "";
      expect_working(connect(std::string(kSlurm) + own, rank));
    });
  }
  in_processes(3, [&](int rank) {
    expect_working(connect(
        "RANK={0} WORLD_SIZE=3 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_JOB_ID=1{0}", rank));
    set_variables("SLURM_STEP_NUM_TASKS=3");
    expect_working(Communicator::connect(rank, 3, url_, {.timeout = 60s}));
  });
}

INSTANTIATE_TEST_SUITE_P(Urls, Launches, testing::Values("file", "tcp"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace tutti::test
