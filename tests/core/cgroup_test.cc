// CPU quotas and memory limits, read from files that are laid out as the kernel's are.

#include "core/cgroup.h"

#include <sched.h>
#include <sys/mount.h>

#include <fstream>

#include "collective/cores.h"
#include "collective/job.h"
#include "tests/support/ranks.h"

namespace tutti::test {
namespace {

class Cgroups : public testing::Test {
 protected:
  void put(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((top() / name).parent_path());
    std::ofstream(top() / name) << text << '\n';
  }
  std::string mount_line(const char* root, const char* folder, const char* type_and_options) const {
    return fmt::format("30 24 0:26 {} {} rw,nosuid shared:4 - {}\n", root,
                       (top() / folder).string(), type_and_options);
  }
  // The process is in /pod/container, under version 2.
  void mount_version_2() const {
    put("cgroup", "0::/pod/container");
    put("mountinfo", "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n" +
                         mount_line("/", "v2", "cgroup2 cgroup2 rw,nsdelegate"));
    put("v2/pod/container/cpu.max", "max 100000");
    put("v2/pod/container/memory.max", "max");
  }
  // Makes this process read the test's files as its own.
  void enter() const {
    ASSERT_EQ(unshare(CLONE_NEWNS), 0);
    ASSERT_EQ(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), 0);
    for (const std::string name : {"cgroup", "mountinfo"}) {
      const std::string own = "/proc/self/" + name;
      ASSERT_EQ(mount((top() / name).c_str(), own.c_str(), nullptr, MS_BIND, nullptr), 0);
    }
  }
  std::vector<double> quotas() const {
    std::vector<double> cores;
    for (const CpuQuota& quota : read_cpu_quotas(top())) cores.push_back(quota.cores);
    return cores;
  }
  const std::filesystem::path& top() const { return directory_.path(); }

 private:
  TemporaryDirectory directory_;
};

TEST_F(Cgroups, WithoutThemThereIsNoLimit) {
  EXPECT_TRUE(quotas().empty());
  EXPECT_EQ(read_memory_limit(7, top()), std::nullopt);
  mount_version_2();
  EXPECT_TRUE(quotas().empty());
  EXPECT_EQ(read_memory_limit(7, top()), std::nullopt);
}

TEST_F(Cgroups, TheLimitsOfAncestorsCount) {
  mount_version_2();
  put("v2/pod/cpu.max", "250000 100000");
  put("v2/pod/container/cpu.max", "25000 50000");
  put("v2/pod/memory.max", "1000");
  EXPECT_EQ(quotas(), (std::vector{2.5, 0.5}));
  EXPECT_EQ(read_memory_limit(50, top()), 1050);
  put("v2/pod/container/memory.swap.max", "0");
  EXPECT_EQ(read_memory_limit(50, top()), 1000);
}

// As Docker mounts it: the container's own cgroup is at the top of each mount.
TEST_F(Cgroups, Version1BesideAnEmptyVersion2) {
  put("cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/a:b\n3:memory:/docker/a:b\n0::/");
  put("mountinfo", mount_line("/", "v2", "cgroup2 cgroup2 rw") +
                       mount_line("/", "cpuset", "cgroup cgroup rw,cpuset") +
                       mount_line("/docker/c", "other", "cgroup cgroup rw,cpu,cpuacct") +
                       mount_line("/docker/a:b", "cpu", "cgroup cgroup rw,cpu,cpuacct") +
                       mount_line("/docker/a:b", "memory", "cgroup cgroup rw,memory"));
  put("cpu/cpu.cfs_quota_us", "-1");
  put("cpu/cpu.cfs_period_us", "100000");
  EXPECT_TRUE(quotas().empty());
  put("cpu/cpu.cfs_quota_us", "150000");
  EXPECT_EQ(quotas(), std::vector{1.5});
  put("memory/memory.limit_in_bytes", "1000");
  put("memory/memory.memsw.limit_in_bytes", "1020");
  EXPECT_EQ(read_memory_limit(50, top()), 1020);
}

TEST(Cores, AreSharedByTheRanksOfAMachineAndOfAQuota) {
  const std::vector<uint64_t> many(20, UINT64_MAX);  // 1,280 cores.
  const std::vector<CpuLimits> ranks{{1, many, {{7, 4}, {8, 3}}},
                                     {1, many, {{7, 4}, {9, 0.5}}},
                                     {1, many},
                                     {1, {0b101}},
                                     {2, {0b1}, {{7, 4}}},
                                     {2, {0b1}}};
  std::vector<double> cores(ranks.size());
  for (int rank = 0; rank < std::ssize(ranks); ++rank) cores[rank] = count_cores_of(rank, ranks);
  EXPECT_EQ(cores, (std::vector{2.0, 0.5, 320.0, 2.0, 0.5, 0.5}));
}

TEST_F(Cgroups, RanksThatShareOneCoreOfQuotaDoNotSpin) {
  SKIP_WITHOUT(layout("namespaces"));
  if (count_cores_of(0, {{CpuLimits::of_this_thread()}}) < 2) GTEST_SKIP() << "there is one core";
  mount_version_2();
  for (const int cores : {1, 2}) {
    put("v2/pod/cpu.max", fmt::format("{}00000 100000", cores));
    const TemporaryDirectory store;
    in_processes(2, [&](int rank) {
      enter();
      const BootstrapArgs bootstrap{rank, 2, 60s};
      const Job job(bootstrap, *open_rendezvous(bootstrap, store.url()), {});
      EXPECT_EQ(job.oversubscribed(), cores == 1);
    });
  }
}

TEST_F(Cgroups, AnAllocationPastTheMemoryLimitIsRefused) {
  SKIP_WITHOUT(layout("namespaces"));
  mount_version_2();
  put("v2/pod/memory.max", std::to_string(100 * kMiB));
  put("v2/pod/memory.swap.max", "0");
  run_ranks(
      layout("memory_processes"), 3,
      [](Communicator& comm) {
        comm.allocate(20 * kMiB);
        expect_error(ErrorCode::invalid_argument, {"cgroup", "104857600"},
                     [&] { comm.allocate(400 * kMiB); });
      },
      [&](int) { enter(); });
}

}  // namespace
}  // namespace tutti::test
