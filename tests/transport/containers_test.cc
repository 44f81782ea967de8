// Jobs under the restrictions of containers: a small /dev/shm, no ptrace, separate mounts and host
// names, and few cores.

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "collective/job.h"
#include "tests/support/checks.h"
#include "tests/support/network.h"

namespace tutti::test {
namespace {

class Containers : public testing::Test {
 protected:
  void SetUp() override { SKIP_WITHOUT(layout("namespaces")); }
};

void use_much_shared_memory(Communicator& comm) {
  check(comm, *Arena::make({}, comm, 24 * kMiB, Memory::allocated), {.count = 2'500'003});
  check_random_scenarios(comm, *Arena::make({}, comm, 4 * kMiB, Memory::registered), 1, 20, kMiB,
                         false);
}

TEST_F(Containers, ASmallDevShm) {
  for (const char* size : {"64m", "1m"}) {
    in_child([&] {
      Network(1).enter(0);
      shell(fmt::format("mount -t tmpfs -o size={} none /dev/shm", size));
      run_ranks(layout("memory_processes"), 4, use_much_shared_memory);
    });
  }
}

TEST_F(Containers, RanksKilledDuringSetUpLeaveNothing) {
  in_child([] {
    Network(1).enter(0);
    ASSERT_EQ(unshare(CLONE_NEWIPC), 0);
    shell("mount -t tmpfs none /dev/shm; mount -t tmpfs none /tmp");
    for (auto delay = 1ms; delay < 200ms; delay *= 2) {
      std::array<pid_t, 3> ranks{};
      for (int rank = 0; rank < 3; ++rank) {
        if ((ranks[rank] = fork()) != 0) continue;
        try {
          while (true) Communicator::connect(rank, 3, "tcp://127.0.0.1:5000").allocate(kMiB);
        } catch (const Error&) {
          _exit(0);
        }
      }
      std::this_thread::sleep_for(delay);
      for (const pid_t rank : ranks) kill(rank, SIGKILL);
      for (const pid_t rank : ranks) waitpid(rank, nullptr, 0);
      EXPECT_TRUE(std::filesystem::is_empty("/dev/shm") && std::filesystem::is_empty("/tmp"));
      shell("test $(wc -l </proc/sysvipc/shm) = 1");
    }
  });
}

TEST(Container, ReadingAnotherProcessIsDenied) {
  run_ranks(layout("memory_processes"), 3, use_much_shared_memory, [](int) {
    std::vector<sock_filter> rules{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
    for (const unsigned call :
         {SYS_process_vm_readv, SYS_process_vm_writev, SYS_ptrace, SYS_pidfd_getfd}) {
      rules.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1));
      rules.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM));
    }
    rules.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
    const sock_fprog program{static_cast<unsigned short>(rules.size()), rules.data()};
    ASSERT_EQ(prctl(PR_SET_DUMPABLE, 0), 0);
    ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
  });
}

// Ranks 0 and 1 differ in name and mounts. Ranks 0 and 2 are alike in both, but on different hosts.
TEST_F(Containers, SharingIsDecidedByTryingIt) {
  const TemporaryDirectory directory;
  in_child([&] {
    const Network network(2);
    in_processes(3, [&](int rank) {
      network.enter(rank / 2);
      ASSERT_EQ(sethostname(rank == 1 ? "other" : "alike", 5), 0);
      if (rank == 1) shell("mount -t tmpfs none /dev/shm");
      const BootstrapArgs bootstrap{rank, 3, 60s};
      const Job job(bootstrap, *open_rendezvous(bootstrap, directory.url()), {});
      EXPECT_EQ(job.members()[0].host, job.members()[1].host);
      EXPECT_NE(job.members()[0].host, job.members()[2].host);
      expect_working(Communicator::connect(rank, 3, directory.url()));
    });
  });
}

// If waiting ranks kept spinning, each step would take a scheduler time slice, and these calls
// would outlast the test's watchdog.
TEST(Container, EightRanksOnTwoCores) {
  run_ranks(
      layout("memory_processes"), 8,
      [](Communicator& comm) {
        check_back_to_back(comm, *Arena::make({}, comm, kMiB), scaled_down(100'000));
      },
      [](int) {
        cpu_set_t cores{};
        sched_getaffinity(0, sizeof cores, &cores);
        for (int core = CPU_SETSIZE - 1; CPU_COUNT(&cores) > 2; --core) CPU_CLR(core, &cores);
        ASSERT_EQ(sched_setaffinity(0, sizeof cores, &cores), 0);
      });
}

}  // namespace
}  // namespace tutti::test
