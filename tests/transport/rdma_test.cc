// Choosing and using real RDMA NICs. Written for the two Soft-RoCE NICs of scripts/test-rdma.

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <fstream>
#include <numeric>

#include "core/error.h"
#include "core/test_hooks.h"
#include "tests/support/network.h"
#include "tests/support/ranks.h"
#include "transport/ucx/rdma_nics.h"

namespace tutti::test {
namespace {

class Rdma : public testing::Test {
 protected:
  void SetUp() override {
    const std::vector<RdmaNic> nics = list_rdma_nics();
    if (nics.size() != 2 || nics[0].interfaces != std::vector<std::string>{"roce0"})
      GTEST_SKIP() << "there is no RDMA NIC: scripts/test-rdma emulates one";
  }

  // Two ranks, each as a host, with default settings. Rank 0's log of the connect must have
  // `words`.
  static void run_job(const std::vector<std::string>& words,
                      const std::function<void(int)>& prelude,
                      const std::function<void(Communicator&)>& body = check_large_sum) {
    const auto check_log = [&](Communicator& comm) {
      const std::string log = testing::internal::GetCapturedStderr();
      for (const std::string& word : words)
        EXPECT_EQ(log.find(word) != std::string::npos, comm.rank() == 0) << word << " in " << log;
      body(comm);
    };
    run_ranks({"rdma", true, false, {.log = "info"}}, 2, check_log, [&](int rank) {
      test_hooks.host_of = [](int own) { return own; };
      use_ucx_over("verbs");
      prelude(rank);
      testing::internal::CaptureStderr();
    });
  }

  static void check_large_sum(Communicator& comm) {
    std::vector<int> values(kMiB + 3);
    std::iota(values.begin(), values.end(), comm.rank());
    comm.allreduce(values);
    for (int i = 0; i < std::ssize(values); ++i) ASSERT_EQ(values[i], 2 * i + 1);
  }

  // Which NICs carry a fair share of what `job` sends.
  static std::vector<bool> nics_used_by(const std::function<void()>& job) {
    const auto packets = [](int nic) {
      long count = 0;
      std::ifstream(
          fmt::format("/sys/class/infiniband/rxe{}/ports/1/hw_counters/sent_pkts", nic)) >>
          count;
      return count;
    };
    const std::array before{packets(0), packets(1)};
    job();
    constexpr long kShare = 2 * kMiB / 4096;
    return {packets(0) - before[0] > kShare, packets(1) - before[1] > kShare};
  }

  // As for a user who is not root.
  static void limit_locked_memory(rlim_t bytes) {
    const rlimit limit{bytes, bytes};
    checked(setrlimit(RLIMIT_MEMLOCK, &limit), "set a limit");
    __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
    std::array<__user_cap_data_struct, 2> none{};
    checked(syscall(SYS_capset, &header, none.data()), "drop capabilities");
  }
};

TEST_F(Rdma, BothRailsCarryTraffic) {
  EXPECT_EQ(nics_used_by([] { run_job({"over UCX on rxe0:1, rxe1:1"}, [](int) {}); }),
            (std::vector{true, true}));
}

TEST_F(Rdma, OnlyTheNamedInterfaceCarriesTraffic) {
  const auto name_one = [](int) { set_variable("TUTTI_INTERFACE", "roce1"); };
  EXPECT_EQ(nics_used_by([&] { run_job({"over UCX on rxe1:1"}, name_one); }),
            (std::vector{false, true}));
}

TEST_F(Rdma, RanksThatCannotReachEachOtherTakeTcp) {
  run_job({"go unused", "a trial message", "over TCP"}, [](int rank) {
    set_variable("UCX_NET_DEVICES", fmt::format("rxe{}:1", rank));
    set_variable("TUTTI_SILENCE", "3s");
  });
}

TEST_F(Rdma, WithLittleLockedMemoryAllRanksTakeTcp) {
  run_job({"go unused", "rank 1: ulimit -l is 64 KiB", "over TCP"}, [](int rank) {
    if (rank == 1) limit_locked_memory(64 * kKiB);
  });
}

TEST_F(Rdma, WithLimitedLockedMemoryUcxCopies) {
  const auto limit_one = [](int rank) {
    if (rank == 1) limit_locked_memory(256 * kMiB);
  };
  run_job({"UCX copies", "limited at rank 1", "over UCX"}, limit_one, [](Communicator& comm) {
    check_large_sum(comm);
    const RegisteredMemory more_than_the_limit = comm.allocate(300 * kMiB * comm.rank() + 1);
    check_large_sum(comm);
  });
}

TEST_F(Rdma, AllocatedMemoryIsRegisteredWithEachNicUntilItIsFreed) {
  run_job(
      {"over UCX"}, [](int) {},
      [](Communicator& comm) {
        constexpr size_t kBytes = 1237 * 4 * kKiB;
        const auto expect_registrations = [&](int count) {
          shell(fmt::format("test $(rdma resource show mr pid {} | grep -c 'mrlen {} ') = {}",
                            getpid(), kBytes, count));
        };
        RegisteredMemory memory = comm.allocate(kBytes);
        expect_registrations(2);
        memory = {};
        check_large_sum(comm);  // The cache drops its stale entries when it is next used.
        expect_registrations(0);
      });
}

}  // namespace
}  // namespace tutti::test
