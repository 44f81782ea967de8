// Listening and accepting, and TLS on a pair of sockets.

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <fstream>

#include "tests/support/network.h"
#include "tests/support/ranks.h"
#include "transport/sockets/connection.h"

namespace tutti::test {
namespace {

Address loopback() { return Address::resolve("127.0.0.1", 0)[0]; }

// Tests run side by side, and rank 0 may listen at such a port late.
TEST(Listener, NoneIsGivenThePortThatATestHasChosen) {
  for (int round = 0; round < 10; ++round) {
    const int chosen = free_port();
    for (int other = 0; other < scaled_down(4000); ++other)
      ASSERT_NE(Address::of(listen_at(loopback())).port(), chosen);
    EXPECT_EQ(Address::of(listen_at(Address::resolve("127.0.0.1", chosen)[0])).port(), chosen);
  }
}

TEST(Listener, TheBacklogIsAsLongAsTheKernelAllows) {
  SKIP_WITHOUT(layout("namespaces"));
  in_child([] {
    Network(1).enter(0);
    shell("echo 50000 >/proc/sys/net/core/somaxconn");
    const Descriptor listener = listen_at(loopback());
    shell("ss -ltnH | grep -qw 50000");
  });
}

TEST(Listener, ANetworkErrorOfOneCallerIsNoFailure) {
  for (const unsigned error : {EPROTO, ENETDOWN, EHOSTUNREACH}) {
    in_child([&] {
      const Descriptor listener = listen_at(loopback());
      const Descriptor caller = connect_to(Address::of(listener), Clock::now() + 60s);
      ASSERT_TRUE(poll_for(listener, POLLIN, 60s));
      std::vector<sock_filter> rules{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                     BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_accept4, 0, 1),
                                     BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
                                     BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
      const sock_fprog program{static_cast<unsigned short>(rules.size()), rules.data()};
      ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
      ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
      EXPECT_FALSE(accept_from(listener));
    });
  }
}

// One end of a TLS stream, whose bytes the test relays to the other.
struct TlsEnd {
  static constexpr size_t kBytesPerKey = 50'000;

  TlsEnd(std::array<int, 2> sockets, const char* identity, size_t size)
      : own(sockets[0]), wire(sockets[1]), tls(own.get(), Key(), identity, kBytesPerKey) {
    for (size_t i = 0; i < size; ++i) outgoing += static_cast<char>((i + size) % 251);
  }
  static std::array<int, 2> socket_pair() {
    std::array<int, 2> ends{};
    checked(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), "make sockets");
    return ends;
  }

  void send_until_full() {
    for (size_t more = 1; more > 0 && sent < outgoing.size(); sent += more)
      more = tls.send({}, {&outgoing[sent], outgoing.size() - sent});
  }
  void receive_all() {
    std::array<char, 10'007> block{};
    while (const size_t got = tls.receive(block.data(), block.size()))
      incoming.append(block.data(), got);
  }
  // Passes on as much as the other end's socket takes, so that a full one pushes back.
  void relay_to(const TlsEnd& other) {
    std::array<char, 4099> block{};
    const ssize_t size = recv(wire.get(), block.data(), block.size(), MSG_PEEK);
    const ssize_t taken = size > 0 ? send(other.wire.get(), block.data(), size, 0) : 0;
    if (taken > 0) records.append(block.data(), recv(wire.get(), block.data(), taken, 0));
  }
  // A KeyUpdate is the one record here of 22 bytes: 5 of message, its type, and the tag.
  int count_key_updates() const {
    int count = 0;
    for (size_t at = 0, length = 0; at + 5 <= records.size(); at += 5 + length) {
      length = 256 * static_cast<uint8_t>(records[at + 3]) + static_cast<uint8_t>(records[at + 4]);
      count += length == 22 ? 1 : 0;
    }
    return count;
  }

  Descriptor own;
  Descriptor wire;
  Tls tls;
  std::string outgoing;
  size_t sent = 0;
  std::string incoming;
  std::string records;  // All that it has sent since the handshake.
};

// Both ends keep their sockets full, so keys are renewed when nothing can be written.
TEST(TlsKeys, AreRenewedByBytesInEachDirectionThatCarriesData) {
  for (const auto& sizes :
       {std::array<size_t, 2>{2'000'003, 1'500'007}, {700'001, 0}, {0, 700'001}}) {
    in_child([&] {
      TlsEnd client(TlsEnd::socket_pair(), "client", sizes[0]);
      TlsEnd server(TlsEnd::socket_pair(), "", sizes[1]);
      do {
        client.tls.handshake();
        client.relay_to(server);
        server.relay_to(client);
      } while (!server.tls.handshake());
      client.records = server.records = "";
      for (int turn = 0; server.incoming.size() < sizes[0] || client.incoming.size() < sizes[1];
           ++turn) {
        ASSERT_LT(turn, 100'000) << "the ends are deadlocked";
        for (TlsEnd* end : {&client, &server}) {
          end->send_until_full();
          end->relay_to(end == &client ? server : client);
          if (turn % 100 == 99) end->receive_all();
        }
      }
      EXPECT_TRUE(server.incoming == client.outgoing && client.incoming == server.outgoing);
      for (const TlsEnd* end : {&client, &server}) {
        // A key also takes the rest of the record that reaches its limit.
        EXPECT_GE(end->count_key_updates(), end->sent / (TlsEnd::kBytesPerKey + 16 * kKiB));
        EXPECT_LE(end->count_key_updates(), end->sent / TlsEnd::kBytesPerKey);
        EXPECT_EQ(end->records.empty(), end->outgoing.empty());
      }
    });
  }
}

TEST(TlsSettings, TheSystemsConfigurationIsOverruled) {
  for (const char* line :
       {"MaxProtocol = TLSv1.2", "Protocol = -TLSv1.3", "CipherString = DEFAULT@SECLEVEL=5",
        "Ciphersuites = TLS_AES_256_GCM_SHA384", "Groups = brainpoolP256r1",
        "SignatureAlgorithms = RSA+SHA1", "VerifyMode = Require", "RecordPadding = 16384"}) {
    SCOPED_TRACE(line);
    const TemporaryDirectory directory;
    const std::filesystem::path file = directory.path() / "openssl.cnf";
    std::ofstream(file) << "openssl_conf = init\n[init]\nssl_conf = ssl\n[ssl]\n"
                        << "system_default = policy\n[policy]\n"
                        << line << "\n";
    in_child([&] {
      set_variable("OPENSSL_CONF", file);
      in_threads(2, [&](int rank) {
        expect_working(Communicator::connect(
            rank, 2, directory.url(),
            {.timeout = 60s, .transport = "tcp", .secret = "ours", .tls = true}));
      });
    });
  }
}

}  // namespace
}  // namespace tutti::test
