// Start-up and traffic between hosts, each simulated by a network namespace.

#include <linux/if_ether.h>
#include <netinet/in.h>

#include <fstream>
#include <sstream>

#include "core/test_hooks.h"
#include "tests/support/checks.h"
#include "tests/support/network.h"
#include "transport/sockets/socket.h"

namespace tutti::test {
namespace {

class Namespaces : public testing::Test {
 protected:
  void SetUp() override { SKIP_WITHOUT(layout("namespaces")); }
  Communicator connect(int rank, int size, Config config = {}) const {
    config.timeout = 60s;
    return Communicator::connect(rank, size, directory_.url(), config);
  }
  TemporaryDirectory directory_;
};

// The addresses at which anything on this host listens for TCP, as "0100007F", with their ports.
std::vector<std::pair<std::string, int>> listeners() {
  std::vector<std::pair<std::string, int>> found;
  for (const char* table : {"/proc/self/net/tcp", "/proc/self/net/tcp6"}) {
    std::ifstream file(table);
    for (std::string line, number, own, other, state; std::getline(file, line);) {
      std::istringstream(line) >> number >> own >> other >> state;
      const size_t colon = own.find(':');
      if (state == "0A")
        found.emplace_back(own.substr(0, colon), std::stoi(own.substr(colon + 1), nullptr, 16));
    }
  }
  return found;
}

TEST_F(Namespaces, AHostNameThatItsOwnHostResolvesToLoopbackOrNotAtAll) {
  for (const char* own_entry : {"127.0.1.1 node0", ""}) {
    in_child([&] {
      Network(2).on_each_host([&](int host) {
        shell(
            fmt::format("mount -t tmpfs none /etc; echo 'hosts: files' >/etc/nsswitch.conf; echo "
                        "'{}' >/etc/hosts",
                        host == 0 ? own_entry : "10.0.0.1 node0"));
        ASSERT_EQ(sethostname(host == 0 ? "node0" : "node1", 5), 0);
        expect_working(Communicator::connect(host, 2, "tcp://node0:5000", {.timeout = 60s}));
      });
    });
  }
}

TEST_F(Namespaces, ADeadFirstInterfaceWithTheSameAddressOnBoth) {
  in_child([&] {
    const Network network(2, 2, false);
    network.on_each_host([&](int host) {
      shell(
          fmt::format("ip link add docker0 up type bridge; ip link set eth0 master docker0; "
                      "ip address add 172.17.0.1/16 dev docker0; ip address add 10.{}.9.1/8 dev "
                      "eth0 noprefixroute; "
                      "ip address add 10.1.0.{}/24 dev eth1",
                      7 + host, host + 1));
      expect_working(connect(host, 2));
      expect_error(ErrorCode::invalid_argument, {"\"eth7\"", "eth1", "lo"},
                   [&] { connect(host, 2, {.interface = "eth7"}); });
    });
  });
}

TEST_F(Namespaces, AnInterfaceThatDropsEverything) {
  in_child([&] {
    Network(2, 2).on_each_host([&](int host) {
      // Packets for the other host's first address go to a NIC that is not there.
      shell(fmt::format("ip neighbour add 10.0.0.{} lladdr 02:00:00:00:00:99 dev eth0", 2 - host));
      expect_working(connect(host, 2));
    });
  });
}

TEST_F(Namespaces, EitherFamilyOfAddressesOrBoth) {
  const std::string four = "ip address add 10.0.0.{0}/24 dev eth{1};";
  const std::string six = "ip address add fd00::{0}/64 dev eth{1} nodad;";
  const std::vector<std::array<std::string, 3>> layouts{{six, six, "[fd00::1]"},
                                                        {four, four, "10.0.0.1"},
                                                        {four + six, six + four, "[fd00::1]"},
                                                        {four + six, six, "[fd00::1]"},
                                                        {four, six + four, "10.0.0.1"}};
  for (const auto& layout : layouts) {
    in_child([&] {
      Network(2, 1, false).on_each_host([&](int host) {
        shell(fmt::format(fmt::runtime(layout[host]), host + 1, 0));
        expect_working(
            Communicator::connect(host, 2, "tcp://" + layout[2] + ":5000", {.timeout = 60s}));
      });
    });
  }
}

TEST_F(Namespaces, ListenersStayInASmallRangeAndIgnoreStrayClients) {
  in_child([&] {
    Network(2).on_each_host([&](int host) {
      const Address own = Address::resolve(fmt::format("10.0.0.{}", host + 1), 7000)[0];
      const Descriptor taken = listen_at(own);
      Communicator comm = connect(host, 2, {.ports = "7000-7002"});
      std::vector<Descriptor> strays;
      for (const auto& [address, port] : listeners()) {
        EXPECT_TRUE(port >= 7000 && port <= 7002) << port;
        for (int i = 0; i < 300 && port != 7000; ++i) {
          const Descriptor& stray =
              strays.emplace_back(connect_to(own.with_port(port), Clock::now() + 10s));
          ASSERT_TRUE(stray);
          if (i % 50 == 0) send(stray.get(), "\x16\3\1\xff\xff junk", 10, MSG_NOSIGNAL);
        }
      }
      EXPECT_EQ(strays.size(), 300);
      expect_working(comm.split(0));  // On new connections.
      expect_error(ErrorCode::system, {"7000", "TUTTI_PORTS", "connects"},
                   [&] { connect(host, 2, {.ports = "7000"}); });
    });
  });
}

TEST_F(Namespaces, AJobOnOneHostListensOnNoOutsideAddress) {
  in_child([&] {
    Network(1).enter(0);
    in_processes(3, [&](int rank) {
      Communicator alone = connect(rank, 3);
      EXPECT_TRUE(listeners().empty());
      alone.barrier();
      Communicator by_tcp = connect(rank, 3, {.transport = "tcp"});
      EXPECT_EQ(listeners().size(), 3);
      for (const auto& [address, port] : listeners()) EXPECT_EQ(address, "0100007F");
      by_tcp.barrier();
    });
  });
}

TEST_F(Namespaces, TlsKeepsTheDataOffTheWire) {
  const std::string words = "nobody else may read this";
  for (const bool tls : {false, true}) {
    in_child([&] {
      Network(2).on_each_host([&](int host) {
        const Descriptor tap(socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK, htons(ETH_P_ALL)));
        ASSERT_TRUE(tap);
        std::vector<char> text(words.size());
        if (host == 0) words.copy(text.data(), text.size());
        connect(host, 2, {.secret = "ours", .tls = tls})
            .broadcast({text.data(), text.size(), DataType::u8}, 0);
        EXPECT_EQ(std::string(text.begin(), text.end()), words);
        std::string wire;
        std::array<char, 65536> packet{};
        for (ssize_t size = 0; (size = recv(tap.get(), packet.data(), packet.size(), 0)) > 0;)
          wire.append(packet.data(), size);
        EXPECT_EQ(wire.find(words) == std::string::npos, tls);
      });
    });
  }
}

TEST_F(Namespaces, SeveralNicsShareALargeCall) {
  in_child([&] {
    Network(2, 2).on_each_host([&](int host) {
      Communicator comm = connect(host, 2, {.interface = "eth0,eth1"});
      check(comm, *Arena::make({}, comm, 20 * kMiB), {.count = 2 * kMiB, .exact_values = true});
      comm.barrier();
      for (const int nic : {0, 1}) EXPECT_NEAR(bytes_sent(nic), 4 * kMiB, 16 * kKiB) << nic;
      comm.barrier();  // A peer that left would close the connections, with their counters.
    });
  });
}

// Each host must send what a job with one rank on each host would, and no more.
TEST_F(Namespaces, LinksCarryTheHierarchicalBound) {
  for (const std::vector<int>& host_of :
       {std::vector{0, 0, 1, 1, 2, 2, 3, 3}, {0, 1, 2, 3, 1, 2, 3, 0, 3, 3, 1}}) {
    in_child([&] {
      const Network network(4);
      const int ranks = static_cast<int>(host_of.size());
      in_processes(ranks, [&](int rank) {
        network.enter(host_of[rank]);
        test_hooks.thresholds.host_shard_bytes = 256 * kKiB;
        test_hooks.thresholds.hierarchy_scratch_bytes = kMiB;
        Communicator comm = connect(rank, ranks);
        const auto arena = Arena::make({}, comm, 20 * kMiB);
        const bool is_first_on_host =
            std::find(host_of.begin(), host_of.end(), host_of[rank]) == host_of.begin() + rank;
        // The bytes that all hosts together send for one call, in units of the whole vector.
        const auto sent_by = [&](Form form, size_t parts) {
          const size_t count = 2 * kMiB / parts;
          comm.barrier();
          const double before = is_first_on_host ? bytes_sent(0) : 0;
          comm.barrier();
          check(comm, *arena, {.form = form, .count = count, .root = 5, .exact_values = true});
          comm.barrier();
          std::array sent{is_first_on_host ? bytes_sent(0) - before : 0.0};
          comm.allreduce(sent);
          return sent[0] / static_cast<double>(count * parts * sizeof(float));
        };
        EXPECT_NEAR(sent_by(Form::allreduce, 1), 6, 0.01);
        EXPECT_NEAR(sent_by(Form::broadcast, 1), 3, 0.01);
        EXPECT_NEAR(sent_by(Form::allgather, ranks), 3, 0.01);
        EXPECT_NEAR(sent_by(Form::reduce_scatter, ranks), 3, 0.01);
      });
    });
  }
}

}  // namespace
}  // namespace tutti::test
