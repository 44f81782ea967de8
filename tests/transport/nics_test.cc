// Which NICs carry the traffic, between hosts that are network namespaces.

#include <linux/capability.h>
#include <sys/syscall.h>

#include <algorithm>
#include <numeric>

#include "core/test_hooks.h"
#include "tests/support/two_nics.h"
#include "transport/sockets/interfaces.h"

namespace tutti::test {
namespace {

constexpr double kControlBytes = 128 * kKiB;  // More than handshakes and monitors need.

const std::string kNoIpv6 = "echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6;";
const std::string kStrictArp =
    "echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore;"
    "echo 2 >/proc/sys/net/ipv4/conf/all/arp_announce;";
const std::string kStrictReversePath = "echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter;";
const std::string kSourceRules =
    "for n in 0 1; do ip route add 10.0.0.0/16 dev eth$n table 10$n;"
    "ip rule add from 10.0.$n.0/24 table 10$n; done;"
    "echo 1 >/proc/sys/net/ipv4/conf/all/arp_filter;";

// A new namespace inherits these from the machine.
void configure_host(const std::string& commands) {
  shell(
      "for file in /proc/sys/net/ipv4/conf/*/arp_* /proc/sys/net/ipv4/conf/*/rp_filter; do "
      "case $file in *_ignore|*_announce|*_filter) echo 0 >$file;; esac; done;" +
      commands);
}

// The kernel then treats the process's sockets as any user's.
void drop_capabilities() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> none{};
  ASSERT_EQ(syscall(SYS_capset, &header, none.data()), 0);
}

// Retransmissions and headers add to the counters, so only the floor of a share is tight.
void expect_carried(int nic, double bytes) {
  const auto [received, sent] = nic_bytes(nic);
  for (const double counted : {received, sent}) {
    EXPECT_GE(counted, bytes) << "eth" << nic;
    EXPECT_LT(counted, 1.9 * bytes + kControlBytes) << "eth" << nic;
  }
}

void expect_one_warning(const std::string& log, const std::vector<std::string>& words) {
  EXPECT_EQ(std::count(log.begin(), log.end(), '\n'), 1) << log;
  for (const std::string& word : words) EXPECT_NE(log.find(word), std::string::npos) << log;
}

class Nics : public TwoNicsTest {
 protected:
  // Runs `body(host)` with no privilege, on two hosts whose two NICs are all in one subnet.
  static void in_one_subnet(const std::string& commands, const std::function<void(int)>& body) {
    SCOPED_TRACE(commands);
    in_child([&] {
      const Network network(2, 2, false);
      network.flatten();
      network.on_each_host([&](int host) {
        configure_host(commands);
        drop_capabilities();
        body(host);
      });
    });
  }
  std::string run_job(int rank, int size, const Config& config = {}) const {
    test_hooks.thresholds.stripes = 2;
    return logged_by([&] {
      Communicator comm = connect(rank, size, config);
      allreduce_large(comm);
      comm.barrier();
    });
  }

  const std::vector<std::string> configurations{"", kStrictReversePath, kNoIpv6 + kStrictArp,
                                                kNoIpv6 + kSourceRules + kStrictReversePath};
};

TEST_F(Nics, InOneSubnetAllCarryTrafficBothWays) {
  for (const std::string& commands : configurations) {
    in_one_subnet(commands, [&](int host) {
      EXPECT_EQ(run_job(host, 2), "");
      for (const int nic : {0, 1}) expect_carried(nic, kLargeBytes / 2);
    });
  }
}

TEST_F(Nics, InOneSubnetOnlyTheNamedOneCarriesTraffic) {
  for (const std::string& commands : configurations) {
    in_one_subnet(commands, [&](int host) {
      // The hosts name different NICs, so that each end has one that its routes would not pick.
      const std::string named = host == 0 ? "eth1" : "eth0";
      EXPECT_EQ(run_job(host, 2, {.interface = named}), "");
      EXPECT_EQ(run_job(host, 2, {.interface = named, .secret = "ours", .tls = true}), "");
      expect_carried(1 - host, 2 * kLargeBytes);
      expect_carried(host, 0);
    });
    in_one_subnet(commands, [&](int host) {
      EXPECT_EQ(run_job(host, 2, {.interface = "eth1"}), "");
      expect_carried(1, kLargeBytes);
      expect_carried(0, 0);
    });
  }
}

TEST_F(Nics, AHostThatCannotSteerWorksAndSaysWhatToSet) {
  for (const std::string& commands : {kNoIpv6, kNoIpv6 + kStrictArp + kStrictReversePath}) {
    in_one_subnet(commands, [&](int host) {
      const std::string log = run_job(host, 2);
      if (host == 0) expect_one_warning(log, {"warning", "eth0", "eth1", "arp_ignore"});
      EXPECT_EQ(run_job(host, 2, {.log = "off"}), "");
    });
  }
}

TEST_F(Nics, InOneSubnetRanksOfOneHostReachEachOther) {
  for (const std::string& commands : configurations) {
    in_one_subnet(commands, [&](int host) {
      in_processes(host + 1, [&](int local_rank) {
        EXPECT_EQ(run_job(host + local_rank, 3, {.transport = "tcp"}), "");
      });
    });
  }
}

// One host sends all by eth0, and the other all by eth1.
TEST_F(Nics, AsymmetricRoutesAreFollowed) {
  in_child([&] {
    Network(2, 2).on_each_host([&](int host) {
      configure_host(host == 0 ? "ip route add 10.1.0.2 via 10.0.0.2"
                               : "ip route add 10.0.0.1 via 10.1.0.1");
      run_job(host, 2);
      EXPECT_GE(nic_bytes(host).sent, kLargeBytes);
      EXPECT_GE(nic_bytes(1 - host).received, kLargeBytes);
    });
  });
  // The same in one subnet. Host 1 would bind to eth1, and then miss what arrives at eth0.
  in_one_subnet(kNoIpv6 + "if ip address show | grep -q 10.0.0.2/; then " + kStrictArp +
                    "else ip route add 10.0.1.2 via 10.0.0.2; fi",
                [&](int host) {
                  run_job(host, 2);
                  EXPECT_GE(nic_bytes(0).sent, kLargeBytes);
                });
}

TEST_F(Nics, AHostWithFewerFastNicsKeepsItsSlowOneFree) {
  in_child([&] {
    Network(2, 2).on_each_host([&](int host) {
      // A bridge counts as slow.
      if (host == 1) {
        shell(
            "ip address flush dev eth1; ip link add slow up type bridge forward_delay 0;"
            "ip link set eth1 master slow; ip address add 10.1.0.2/24 dev slow");
      }
      run_job(host, 2);
      expect_carried(0, kLargeBytes);
      expect_carried(1, 0);
    });
  });
}

TEST_F(Nics, ALostPacketAtConnectMovesNothing) {
  in_child([&] {
    const Network network(2, 2);
    network.on_each_host([&](int host) {
      std::vector<int> expected(kMiB + 1);
      std::iota(expected.begin(), expected.end(), 7);
      const std::string log = logged_by([&] {
        Communicator comm = connect(host, 2);
        comm.barrier();
        if (host == 0) {
          // The first message makes new connections.
          network.unplug(0, 0);
          const std::jthread cable([&] {
            std::this_thread::sleep_for(300ms);
            network.plug(0, 0, 0);
          });
          comm.send(expected, 1);
        } else {
          std::vector<int> values(expected.size());
          comm.recv(values, 0);
          EXPECT_EQ(values, expected);
        }
        comm.barrier();
      });
      EXPECT_EQ(log, "");
      expect_carried(1, 0);
    });
  });
}

TEST_F(Nics, AFallbackIsLoggedOnceAndEndsWhenTheNicIsBack) {
  in_child([&] {
    const Network network(2, 2);
    network.unplug(1, 0);
    network.on_each_host([&](int host) {
      test_hooks.thresholds.stripes = 2;
      const std::string log = logged_by([&] {
        Communicator comm = connect(host, 2);
        allreduce_large(comm);
        for (int i = 0; i < 3; ++i) expect_working(comm.split(0));
        expect_carried(0, 0);
        comm.barrier();
        if (host == 1) network.plug(1, 0, 0);
        comm.barrier();
        shell("ip neighbour flush dev eth0");  // Or ARP would wait a second before it asks again.
        Communicator fresh = comm.split(0);
        allreduce_large(fresh);
        comm.barrier();
      });
      expect_one_warning(log, {"warning", "eth0 (10.0.0.", "eth1 (10.1.0."});
      expect_carried(0, kLargeBytes / 2);
    });
  });
}

TEST_F(Nics, ALabelOfAnAddressIsNoFurtherNic) {
  in_child([&] {
    const Network network(1, 2);
    network.enter(0);
    shell("ip address add 10.5.0.1/24 dev eth0 label eth0:1");
    const Interfaces chosen = choose_interfaces(list_interfaces(), {});
    ASSERT_EQ(chosen.nics, 2);
    EXPECT_NE(chosen.all[0].index, chosen.all[1].index);
    EXPECT_EQ(choose_interfaces(list_interfaces(), {"eth0:1"}).all.at(0).addresses.size(), 1);
  });
}

TEST_F(Nics, AVethComesAfterANicOfUnknownSpeed) {
  in_child([&] {
    const Network network(1);
    network.enter(0);
    // A macvlan has the speed of the device below it, and a bridge with no port has none.
    shell(
        "ip link add below up type bridge; ip link add cloud0 link below up type macvlan;"
        "ip address add 10.5.0.1/24 dev cloud0");
    const Interfaces chosen = choose_interfaces(list_interfaces(), {});
    ASSERT_EQ(chosen.all.size(), 2);
    EXPECT_EQ(chosen.all[0].name, "cloud0");
    EXPECT_EQ(chosen.all[0].megabits, 0);
    EXPECT_EQ(chosen.nics, 1);
  });
}

}  // namespace
}  // namespace tutti::test
