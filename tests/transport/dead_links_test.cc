// NICs that die or refuse in mid-job, and what must not be taken for that.

#include <sys/mount.h>

#include <csignal>
#include <numeric>

#include "core/test_hooks.h"
#include "tests/support/two_nics.h"

namespace tutti::test {
namespace {

constexpr auto kSilence = 3s;  // The least that keepalives can measure.

class DeadLinks : public TwoNicsTest {
 protected:
  // UCX looks for NICs in /sys, which shows the namespace in which it was mounted.
  static bool mount_sysfs() { return mount("sysfs", "/sys", "sysfs", 0, nullptr) == 0; }

  // Runs a rank on each of `hosts` hosts.
  void run(int hosts, const std::function<void(const Network&, Communicator&)>& body,
           bool flat = false) const {
    in_child([&] {
      const Network network(hosts, 2, !flat);
      if (flat) network.flatten();
      network.on_each_host([&](int host) {
        test_hooks.thresholds.stripes = 2;
        ASSERT_TRUE(config_.transport != "ucx" || mount_sysfs());
        Communicator comm = connect(host, hosts, config_);
        allreduce_large(comm);
        comm.barrier();
        body(network, comm);
      });
    });
  }

  static Error expect_loss(Communicator& comm, const std::vector<std::string>& words) {
    std::vector<int> values(kMiB);
    return expect_error(ErrorCode::peer_lost, words, [&] {
      while (true) comm.allreduce(values);
    });
  }

  // Host 2 loses a NIC. All ranks must hear of a link that ends there, and all go on without it.
  void lose_nic(int nic, bool flat, const std::string& address) const {
    run(
        3,
        [&](const Network& network, Communicator& comm) {
          if (comm.rank() == 2) network.unplug(2, nic);
          const Error error = expect_loss(
              comm, {"the link from", fmt::format("eth{} ({})", nic, address), "TUTTI_SILENCE"});
          const std::string message = error.what();
          EXPECT_EQ(message.find("lost rank"), std::string::npos) << message;
          EXPECT_EQ(message.find(fmt::format("eth{}", 1 - nic)), std::string::npos) << message;
          ASSERT_EQ(error.ranks().size(), 2) << message;
          EXPECT_EQ(error.ranks()[1], 2) << message;
          comm = comm.shrink();
          EXPECT_EQ(comm.size(), 3);
          allreduce_large(comm);
          comm.barrier();
        },
        flat);
  }

  // Stops this process for `time`.
  static void suspend(milliseconds time) {
    const pid_t own = getpid();
    if (fork() == 0) {
      kill(own, SIGSTOP);
      std::this_thread::sleep_for(time);
      _exit(kill(own, SIGCONT));
    }
    std::this_thread::sleep_for(200ms);
  }

  Config config_{.log = "off", .silence = kSilence};
};

TEST_F(DeadLinks, ANicThatCarriesOnlyDataIsNamed) { lose_nic(1, false, "10.1.0.3"); }
TEST_F(DeadLinks, ANicThatCarriesTheMonitorsTooIsNamed) { lose_nic(0, false, "10.0.0.3"); }
TEST_F(DeadLinks, ANicThatSharesItsSubnetIsNamed) { lose_nic(0, true, "fe80::3"); }

// The send ends in the socket's buffer, so only the receiver can notice.
TEST_F(DeadLinks, AMessageThatIsLostOnTheWayNamesTheLink) {
  run(2, [](const Network& network, Communicator& comm) {
    int value = 0;
    const auto pass = [&] { comm.rank() == 0 ? comm.send(value, 1) : comm.recv(value, 0); };
    pass();
    comm.barrier();
    if (comm.rank() == 0) network.unplug(0, 0);
    expect_error(ErrorCode::peer_lost, {"the link from eth0 (10.0.0.2) to eth0 (10.0.0.1)"}, [&] {
      pass();
      for (; comm.rank() == 0; std::this_thread::sleep_for(10ms)) comm.check();
    });
  });
}

TEST_F(DeadLinks, AHostThatLosesAllItsNicsIsNamedAlone) {
  run(3, [](const Network& network, Communicator& comm) {
    // The data's NIC goes first, so its silence is the first to reach the limit.
    if (comm.rank() == 2) {
      network.unplug(2, 1);
      std::this_thread::sleep_for(1200ms);
      network.unplug(2, 0);
    }
    const Error error = expect_loss(comm, {"has not answered", "eth0 (10.0.0.3)"});
    if (comm.rank() == 2) return;
    EXPECT_EQ(error.ranks(), std::vector{2}) << error.what();
    expect_working(comm.shrink());
  });
}

TEST_F(DeadLinks, ANicThatDiesWhileIdleIsNamedAtTheNextCall) {
  run(2, [](const Network& network, Communicator& comm) {
    if (comm.rank() == 1) network.unplug(1, 1);
    std::this_thread::sleep_for(2 * kSilence);  // The kernel has closed the connection by then.
    comm.barrier();                             // It needs only eth0.
    expect_loss(comm, {"eth1 (10.1.0.1)", "eth1 (10.1.0.2)", "TUTTI_SILENCE"});
  });
}

TEST_F(DeadLinks, AStoppedRankBehindADeadNicIsNotLost) {
  run(2, [](const Network& network, Communicator& comm) {
    if (comm.rank() == 1) {
      network.unplug(1, 0);
      suspend(2 * kSilence);
    }
    const Error error = expect_loss(comm, {"the link from", "eth0 (10.0.0.2)"});
    EXPECT_EQ(error.ranks(), (std::vector{0, 1}));
    comm = comm.shrink();
    EXPECT_EQ(comm.size(), 2);
    expect_working(std::move(comm));
  });
}

// The root sends far more than the sockets hold, to a rank that is stopped and one that is late.
TEST_F(DeadLinks, AFullReceiveWindowIsNoSilence) {
  run(3, [](const Network&, Communicator& comm) {
    std::vector<int> values(6 * kMiB + 1);
    std::iota(values.begin(), values.end(), comm.rank());
    if (comm.rank() == 1) suspend(2 * kSilence);
    if (comm.rank() == 2) std::this_thread::sleep_for(2 * kSilence + 1s);
    comm.broadcast(values, 0);
    for (int i = 0; i < std::ssize(values); ++i) ASSERT_EQ(values[i], i);
  });
}

TEST_F(DeadLinks, EveryIdleConnectionHasKeepalives) {
  run(2, [](const Network&, Communicator& comm) {
    // A connection shows another timer until its last bytes are acknowledged.
    shell(
        "for i in $(seq 500); do ss -tonH state established | grep -qv keepalive || exit 0;"
        "sleep 0.01; done; exit 1");
    shell("test $(ss -tnH state established | wc -l) -ge 4");
    comm.barrier();
  });
}

// The sender's kernel forgets the connection, and answers a keepalive with a reset.
TEST_F(DeadLinks, KeepalivesLoseNothingThatAnEndedRankSent) {
  run(2, [](const Network&, Communicator& comm) {
    shell("echo 1 >/proc/sys/net/ipv4/tcp_fin_timeout");
    std::array value{comm.rank() + 41};
    if (comm.rank() == 1) std::this_thread::sleep_for(kSilence);
    comm.broadcast(value, 0);
    EXPECT_EQ(value[0], 41);
  });
}

// A host with no rank plays the firewall: it takes over an address, and answers with resets.
TEST_F(DeadLinks, ARefusalOnOneNicIsNoDeath) {
  in_child([&] {
    const Network network(3, 2);
    in_processes(2, [&](int rank) {
      network.enter(rank);
      Communicator comm = connect(rank, 2, {.log = "off", .silence = kSilence});
      comm.barrier();
      if (rank == 0) {
        std::this_thread::sleep_for(200ms);
        network.unplug(1, 0);
        network.run(2, "ip address add 10.0.0.2/24 dev eth0");
        shell("ip neighbour flush dev eth0");
      }
      expect_loss(comm, {"lost the connection", "eth0 (10.0.0.2)"});
      comm = comm.shrink();
      EXPECT_EQ(comm.size(), 2);
      expect_working(std::move(comm));
    });
  });
}

class UcxDeadLinks : public DeadLinks {
 protected:
  void SetUp() override {
    SKIP_WITHOUT(layout("namespaces"));
    SKIP_WITHOUT(ucx_layout("tcp"));
    const bool can_mount = holds_in_child([] {
      Network(1).enter(0);
      return mount_sysfs();
    });
    if (!can_mount) GTEST_SKIP() << "a namespace cannot mount its own /sys here";
    config_.transport = "ucx";
  }

  // Keeps UCX's variables out of later tests.
  static void over_tcp(const std::function<void()>& body) {
    in_child([&] {
      use_ucx_over("tcp");
      body();
    });
  }
};

TEST_F(UcxDeadLinks, ARailThatCarriesOnlyDataIsNamed) {
  over_tcp([&] { lose_nic(1, false, "10.1.0.3"); });
}

TEST_F(UcxDeadLinks, ARailThatCarriesTheMonitorsTooIsNamed) {
  over_tcp([&] { lose_nic(0, false, "10.0.0.3"); });
}

// UCX cannot even make a worker on such a NIC.
TEST_F(UcxDeadLinks, TheJobGoesOnWithoutANicThatIsDownAndWarnsOnce) {
  config_.log = "warn";
  over_tcp([&] {
    run(2, [](const Network&, Communicator& comm) {
      if (comm.rank() == 1) shell("ip link set eth1 down");
      expect_loss(comm, {"the link from", "eth1 (10.1.0.2)"});
      const std::string log = logged_by([&] {
        for (int round = 0; round < 2; ++round) {
          comm = comm.shrink();
          allreduce_large(comm);
          comm.barrier();
        }
      });
      EXPECT_EQ(comm.size(), 2);
      const std::string warning = "falling back to the link from eth0";
      EXPECT_EQ(log.find(warning) != std::string::npos, comm.rank() == 0) << log;
      EXPECT_EQ(log.find(warning), log.rfind(warning)) << log;
    });
  });
}

TEST_F(UcxDeadLinks, AStoppedRankIsNoSilence) {
  over_tcp([&] {
    run(2, [](const Network&, Communicator& comm) {
      if (comm.rank() == 1) suspend(2 * kSilence);
      allreduce_large(comm);
    });
  });
}

// The ranks exchange their addresses over eth0, and UCX then connects over the dead eth1.
TEST_F(UcxDeadLinks, AConnectThatGetsNoAnswerEndsAtTheTimeout) {
  over_tcp([&] {
    set_variable("UCX_NET_DEVICES", "eth1");
    run(2, [](const Network& network, Communicator& comm) {
      // Otherwise a failure of ARP would end the connect.
      shell(fmt::format("ip neighbour change 10.1.0.{} dev eth1 nud permanent", 2 - comm.rank()));
      std::this_thread::sleep_for(200ms);
      network.unplug(comm.rank(), 1);
      std::this_thread::sleep_for(200ms);
      const Options options{.timeout = 1s};
      int value = 0;
      const Countdown in_time(15s);  // A blocking connect takes two minutes.
      expect_error(ErrorCode::timeout, {}, [&] {
        comm.rank() == 0 ? comm.send(value, 1, options) : comm.recv(value, 0, options);
        for (; comm.rank() == 0; std::this_thread::sleep_for(10ms)) comm.check();
      });
      EXPECT_FALSE(in_time.is_over());
    });
  });
}

}  // namespace
}  // namespace tutti::test
