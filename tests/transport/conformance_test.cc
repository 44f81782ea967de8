// What every Transport must do.

#include <algorithm>
#include <random>
#include <thread>

#include "core/hash.h"
#include "core/types.h"
#include "tests/support/ranks.h"
#include "transport/shm/shm_transport.h"
#include "transport/tcp/tcp_transport.h"
#include "transport/ucx/ucx_transport.h"

namespace tutti::test {
namespace {

constexpr int kRanks = 3;

// The transports of three ranks. UCX is loaded once in a process, so each test has its own.
class Ends {
 public:
  explicit Ends(const std::string& kind) {
    if (kind.starts_with("ucx_")) use_ucx_over(kind.substr(4));
    std::vector<Endpoint> endpoints;
    for (ConnectionManager& board : boards_) {
      board.listen_on(loopback_only(), {});
      endpoints.push_back(board.endpoint());
    }
    const Key key = Key::random();
    for (int rank = 0; rank < kRanks; ++rank) {
      boards_[rank].join(rank, key, endpoints, kind == "tls");
      const ConnectionScope scope{&boards_[rank], {7}, {0, 1, 2}};
      if (kind == "shm")
        ends_[rank] = std::make_unique<ShmTransport>(scope, std::vector(kRanks, true));
      else if (kind.starts_with("ucx_"))
        ends_[rank] = make_ucx_transport(scope);
      else
        ends_[rank] = std::make_unique<TcpTransport>(scope, 0);
    }
  }

  std::unique_ptr<Transport>& operator[](int rank) { return ends_[rank]; }

  // Sends `text` from rank 0 to rank 1, and returns what rank 1 read meanwhile: at most `most`.
  std::string pass(const std::string& text, size_t most) {
    std::string got(most, '\0');
    for (size_t sent = 0, received = 0; sent < text.size() || received < most;) {
      if (sent < text.size()) sent += ends_[0]->send(1, {}, {&text[sent], text.size() - sent});
      if (received < most) received += ends_[1]->receive(0, &got[received], most - received);
      ends_[1]->arm(0, false);
    }
    return got;
  }

 private:
  std::array<ConnectionManager, kRanks> boards_;
  std::array<std::unique_ptr<Transport>, kRanks> ends_;
};

// A transport with no descriptor to offer has its caller look again soon.
bool wakes(Transport::Wakeup wakeup, milliseconds time) {
  pollfd entry{wakeup.descriptor, wakeup.events, 0};
  return wakeup.descriptor < 0 || poll_for({&entry, 1}, time);
}

class Conformance : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam().starts_with("ucx_")) {
      SKIP_WITHOUT(layout("network_ucx"));
    }
  }
  static void with_ends(const std::function<void(Ends&)>& body) {
    in_child([&] {
      Ends ends(GetParam());
      body(ends);
    });
  }
};

constexpr size_t kBytes = 3 * kMiB + 17;

std::vector<char> stream(int from, int to) {
  std::vector<char> bytes(kBytes);
  for (size_t i = 0; i < kBytes; ++i)
    bytes[i] = static_cast<char>(mix(from * kRanks + to + 1, i) >> 20);
  return bytes;
}

// Moves both streams between `rank` and `peer` in pieces of random sizes, a step at a time.
class Trade {
 public:
  Trade(Transport& end, int rank, int peer)
      : end_(end),
        peer_(peer),
        random_(rank),
        out_(stream(rank, peer)),
        expected_(stream(peer, rank)) {}

  bool step() {
    if (sent_ == body_end_) {
      head_end_ = std::min<size_t>(sent_ + random_() % 20, kBytes);
      body_end_ = after(head_end_);
    }
    const size_t body = std::max(sent_, head_end_);
    if (sent_ < body_end_)
      sent_ +=
          end_.send(peer_, {&out_[sent_], body - sent_}, {out_.data() + body, body_end_ - body});
    if (received_ == room_end_) room_end_ = after(received_);
    if (received_ < room_end_)
      received_ += end_.receive(peer_, &in_[received_], room_end_ - received_);
    EXPECT_TRUE(sent_ <= body_end_ && received_ <= room_end_);
    return sent_ < kBytes || received_ < kBytes;
  }
  bool is_right() const { return in_ == expected_; }

 private:
  size_t after(size_t at) {
    return std::min<size_t>(at + random_() % (1U << random_() % 20), kBytes);
  }

  Transport& end_;
  int peer_;
  std::mt19937 random_;
  std::vector<char> out_, expected_, in_ = std::vector<char>(kBytes);
  size_t sent_ = 0, head_end_ = 0, body_end_ = 0, received_ = 0, room_end_ = 0;
};

TEST_P(Conformance, KeepsEveryStreamWholeAndInOrder) {
  with_ends([](Ends& ends) {
    in_threads(kRanks, [&](int rank) {
      EXPECT_TRUE(ends[rank]->reaches((rank + 1) % kRanks));
      Trade next(*ends[rank], rank, (rank + 1) % kRanks);
      Trade previous(*ends[rank], rank, (rank + 2) % kRanks);
      for (bool busy = true; busy; std::this_thread::yield()) {
        busy = next.step();
        busy |= previous.step();
      }
      EXPECT_TRUE(next.is_right() && previous.is_right());
    });
  });
}

TEST_P(Conformance, NeverWaitsAndWakesASleeper) {
  with_ends([](Ends& ends) {
    std::vector<char> block(64 * kMiB);
    EXPECT_EQ(ends[2]->receive(0, block.data(), 1), 0);
    EXPECT_EQ(ends.pass("hello", 5), "hello");
    // Each sleeps whenever it can go no further.
    in_threads(2, [&](int rank) {
      std::vector<char> own(block.size());
      if (rank == 1) std::this_thread::sleep_for(100ms);
      for (size_t moved = 0; moved < own.size();) {
        const Transport::Wakeup wakeup = ends[rank]->arm(1 - rank, rank == 0);
        const size_t left = own.size() - moved;
        const size_t step = rank == 0 ? ends[0]->send(1, {}, {&own[moved], left})
                                      : ends[1]->receive(0, &own[moved], left);
        moved += step;
        ASSERT_TRUE(step > 0 || wakes(wakeup, 20s));
      }
    });
  });
}

// As after a call that failed, whose caller then reuses the buffer or frees it.
TEST_P(Conformance, ReadsNoBufferAfterItsSendIsGivenUp) {
  with_ends([](Ends& ends) {
    EXPECT_EQ(ends.pass("hello", 5), "hello");
    std::vector<char> buffer = stream(0, 1);
    const size_t sent = ends[0]->send(1, {}, {buffer.data(), kBytes});
    std::ranges::fill(buffer, 0);

    std::vector<char> got(kBytes);
    size_t received = 0;
    while (received == 0 || received < sent) {
      ends[0]->arm(1, true);
      received += ends[1]->receive(0, &got[received], kBytes - received);
    }
    EXPECT_TRUE(std::equal(got.data(), got.data() + received, stream(0, 1).begin()));
  });
}

// Rank 2 may come only once rank 0 has gone on.
TEST_P(Conformance, ARankThatAwaitsANewPeerHoldsUpNoSend) {
  with_ends([](Ends& ends) {
    EXPECT_EQ(ends.pass("hello", 5), "hello");
    char byte = 0;
    do {
      ends[1]->arm(2, false);
      ASSERT_EQ(ends[1]->receive(2, &byte, 1), 0);
    } while (ends[0]->send(1, {}, {"!", 1}) == 0);
    while (ends[1]->receive(0, &byte, 1) == 0) ends[1]->arm(0, false);
    EXPECT_EQ(byte, '!');
  });
}

TEST_P(Conformance, GivesAPeersLastBytesAndThenItsLoss) {
  with_ends([](Ends& ends) {
    std::string got = ends.pass("last words", 1);
    ends[0].reset();
    expect_error(ErrorCode::peer_lost, {}, [&] {
      for (char byte = 0;;) {
        wakes(ends[1]->arm(0, false), 1ms);
        if (ends[1]->receive(0, &byte, 1) == 1) got += byte;
      }
    });
    EXPECT_EQ(got, "last words");
  });
}

INSTANTIATE_TEST_SUITE_P(Transports, Conformance,
                         testing::Values("shm", "tcp", "tls", "ucx_tcp", "ucx_posix"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace tutti::test
