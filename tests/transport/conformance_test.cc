// What every Transport must do.

#include <random>
#include <thread>

#include "core/hash.h"
#include "core/types.h"
#include "tests/support/ranks.h"
#include "transport/shm/shm_transport.h"
#include "transport/tcp/tcp_transport.h"

namespace tutti::test {
namespace {

constexpr int kRanks = 3;

class Conformance : public testing::TestWithParam<std::string> {
 protected:
  Conformance() {
    std::vector<Contact> contacts;
    for (Switchboard& board : boards_) {
      board.listen_on_cards({loopback_interface()});
      contacts.push_back(board.contact());
    }
    for (int rank = 0; rank < kRanks; ++rank) {
      boards_[rank].join(rank, {1, 2}, contacts);
      const Lines lines{&boards_[rank], 7, {0, 1, 2}};
      if (GetParam() == "shm")
        ends_[rank] = std::make_unique<ShmTransport>(lines, std::vector(kRanks, true));
      else
        ends_[rank] = std::make_unique<TcpTransport>(lines, 0, "lo");
    }
  }

  // Links ranks 0 and 1, by passing a byte.
  void link() {
    char byte = 1;
    while (ends_[0]->send(1, {&byte, 1}, {}) == 0) {
    }
    while (ends_[1]->receive(0, &byte, 1) == 0) {
    }
  }

  static bool wakes(Transport::Wakeup wakeup, milliseconds time) {
    pollfd entry{wakeup.descriptor, wakeup.events, 0};
    return poll_for({&entry, 1}, time);
  }

  std::array<Switchboard, kRanks> boards_;
  std::array<std::unique_ptr<Transport>, kRanks> ends_;
};

TEST_P(Conformance, KeepsEveryStreamWholeAndInOrder) {
  constexpr size_t kBytes = 3 * kMiB + 17;
  const auto stream = [](int from, int to) {
    std::vector<char> bytes(kBytes);
    for (size_t i = 0; i < kBytes; ++i)
      bytes[i] = static_cast<char>(mix(from * kRanks + to + 1, i) >> 20);
    return bytes;
  };
  in_threads(kRanks, [&](int rank) {
    std::mt19937 random(rank);
    std::array<std::vector<char>, kRanks> out;
    std::array<std::vector<char>, kRanks> in;
    std::array<size_t, kRanks> sent{};
    std::array<size_t, kRanks> received{};
    for (int peer = 0; peer < kRanks; ++peer) {
      EXPECT_TRUE(ends_[rank]->reaches(peer));
      out[peer] = stream(rank, peer);
      in[peer].resize(kBytes);
    }
    for (size_t moved = 0; moved < 2 * (kRanks - 1) * kBytes; std::this_thread::yield()) {
      const int peer = (rank + 1 + static_cast<int>(random() % (kRanks - 1))) % kRanks;
      const size_t head = std::min<size_t>(random() % 20, kBytes - sent[peer]);
      const size_t body =
          std::min<size_t>(random() % (1U << random() % 20), kBytes - sent[peer] - head);
      const char* next = out[peer].data() + sent[peer];
      const size_t gave =
          head + body == 0 ? 0 : ends_[rank]->send(peer, {next, head}, {next + head, body});
      const size_t room =
          std::min<size_t>(random() % (1U << random() % 20), kBytes - received[peer]);
      const size_t took =
          room == 0 ? 0 : ends_[rank]->receive(peer, &in[peer][received[peer]], room);
      ASSERT_TRUE(gave <= head + body && took <= room);
      sent[peer] += gave;
      received[peer] += took;
      moved += gave + took;
    }
    for (int peer = 0; peer < kRanks; ++peer)
      EXPECT_TRUE(peer == rank || in[peer] == stream(peer, rank));
  });
}

TEST_P(Conformance, NeverWaitsAndWakesASleeper) {
  std::vector<char> block(kMiB);
  EXPECT_EQ(ends_[2]->receive(0, block.data(), 1), 0);
  link();
  const Transport::Wakeup data = ends_[1]->arm(0, false);
  EXPECT_FALSE(wakes(data, 0ms));
  size_t pending = 0;
  while (const size_t sent = ends_[0]->send(1, {}, {block.data(), block.size()})) pending += sent;
  EXPECT_TRUE(wakes(data, 10s));

  const Transport::Wakeup room = ends_[0]->arm(1, true);
  while (pending > 0) pending -= ends_[1]->receive(0, block.data(), block.size());
  EXPECT_TRUE(wakes(room, 10s));
}

TEST_P(Conformance, GivesAPeersLastBytesAndThenItsLoss) {
  link();
  ASSERT_EQ(ends_[0]->send(1, {"last ", 5}, {"words", 5}), 10);
  ends_[0].reset();
  std::string got;
  expect_error(ErrorCode::peer_lost, {}, [&] {
    for (char byte = 0;;) {
      wakes(ends_[1]->arm(0, false), 1ms);
      if (ends_[1]->receive(0, &byte, 1) == 1) got += byte;
    }
  });
  EXPECT_EQ(got, "last words");
}

INSTANTIATE_TEST_SUITE_P(Transports, Conformance, testing::Values("shm", "tcp"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace tutti::test
