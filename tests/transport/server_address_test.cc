// A tcp:// rendezvous whose name comes late, moves, or belongs to a service in front of rank 0.

#include <fstream>
#include <thread>

#include "tests/support/checks.h"
#include "tests/support/network.h"
#include "transport/sockets/socket.h"

namespace tutti::test {
namespace {

class ServerAddress : public testing::Test {
 protected:
  void SetUp() override { SKIP_WITHOUT(layout("namespaces")); }
};

// Gives this host an /etc of its own, in which names come from `source` alone.
void use_names_from(const std::string& source) {
  shell(fmt::format("mount -t tmpfs none /etc; echo 'hosts: {}' >/etc/nsswitch.conf", source));
}

TEST_F(ServerAddress, ANameThatAppearsLateOrMoves) {
  for (const char* at_first : {"", "10.0.0.2 trainer-0.job"}) {
    in_child([&] {
      Network(2).on_each_host([&](int host) {
        use_names_from("files");
        std::ofstream("/etc/hosts") << at_first << "\n";
        const std::jthread publisher([] {
          std::this_thread::sleep_for(300ms);
          std::ofstream("/etc/hosts") << "10.0.0.1 trainer-0.job\n";
        });
        expect_working(
            Communicator::connect(host, 2, "tcp://trainer-0.job:5000", {.timeout = 60s}));
      });
    });
  }
}

TEST_F(ServerAddress, ANameServerThatNeverAnswersEndsInTheTimeout) {
  in_child([&] {
    Network(1).on_each_host([&](int) {
      use_names_from("dns");
      // Longer than the test's watchdog.
      std::ofstream("/etc/resolv.conf") << "nameserver 127.0.0.1\nnameserver 127.0.0.1\n"
                                           "nameserver 127.0.0.1\noptions timeout:30 attempts:5\n";
      const Descriptor silent(socket(AF_INET, SOCK_DGRAM, 0));
      const Address address = Address::resolve("127.0.0.1", 53)[0];
      ASSERT_EQ(bind(silent.get(), address.get(), address.length), 0);
      expect_error(ErrorCode::timeout, {"trainer-0.job port 5000", "resolver did not answer"}, [] {
        Communicator::connect(1, 2, "tcp://trainer-0.job:5000", {.timeout = 300ms});
      });
    });
  });
}

TEST_F(ServerAddress, AMisspeltNameIsInEachRanksError) {
  in_child([&] {
    Network(2).on_each_host([&](int host) {
      use_names_from("files");
      expect_error(ErrorCode::timeout, {"traner port 5000"}, [&] {
        Communicator::connect(host, 2, "tcp://traner:5000", {.timeout = 500ms});
      });
    });
  });
}

// Copies bytes both ways until either end closes.
void relay(const std::array<Descriptor, 2>& ends) {
  for (int from = 0;; from = 1 - from) {
    if (!poll_for(ends[from], POLLIN, 1ms)) continue;
    char block[4096];
    const ssize_t bytes = recv(ends[from].get(), block, sizeof block, 0);
    if (bytes <= 0) return;
    ASSERT_EQ(send(ends[1 - from].get(), block, bytes, MSG_NOSIGNAL), bytes);
  }
}

// Like a load balancer, the proxy accepts a client before it knows whether rank 0 listens.
TEST_F(ServerAddress, AProxyInFrontOfRankZero) {
  const TemporaryDirectory directory;
  in_child([&] {
    Network(3).on_each_host([&](int host) {
      if (host < 2) {
        while (host == 0 && is_empty(directory.path())) std::this_thread::sleep_for(5ms);
        return expect_working(
            Communicator::connect(host, 2, "tcp://10.0.0.3:5000", {.timeout = 60s}));
      }
      const Descriptor listener = listen_at(Address::resolve("10.0.0.3", 5000)[0]);
      std::array<Descriptor, 2> ends;
      while (!ends[1]) {
        ends[0] = Descriptor();
        ASSERT_TRUE(poll_for(listener, POLLIN, 30s));
        ends[0] = accept_from(listener);
        ends[1] = connect_to(Address::resolve("10.0.0.1", 5000)[0], Clock::now() + 10s);
        char hello[4096];  // Reading it first makes the close an orderly one.
        if (!ends[1] && poll_for(ends[0], POLLIN, 10s)) recv(ends[0].get(), hello, sizeof hello, 0);
        create_directory(directory.path() / "called");
      }
      relay(ends);
    });
  });
}

}  // namespace
}  // namespace tutti::test
