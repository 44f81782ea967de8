// The contract of Transport, tested on shared memory, TCP, TLS and UCX.

#include <algorithm>
#include <cstring>
#include <random>
#include <thread>

#include "core/hash.h"
#include "core/thresholds.h"
#include "core/types.h"
#include "tests/support/ranks.h"
#include "transport/posted_message.h"
#include "transport/shm/shm_transport.h"
#include "transport/tcp/tcp_transport.h"
#include "transport/ucx/rails.h"

namespace tutti::test {
namespace {

constexpr int kRanks = 3;

// "ucx_polled" has no wake-up events, like EFA.
std::string back_end_of(const std::string& kind) {
  return kind == "ucx_polled" ? "tcp" : kind.substr(4);
}

// The transports of three ranks. A process reads UCX's settings only once, so each test runs in a
// child process.
class RankTransports {
 public:
  explicit RankTransports(const std::string& kind) {
    if (kind.starts_with("ucx_")) {
      use_ucx_over(back_end_of(kind));
      ucx_ = open_rails(read_settings({.transport = "ucx"}), {"lo"}, kRanks);
      EXPECT_EQ(ucx_.is_rdma, kind == "ucx_verbs");
      if (kind == "ucx_polled") ucx_.rails[0].has_events = false;
    }
    std::vector<Endpoint> endpoints;
    for (ConnectionManager& manager : managers_) {
      manager.listen_on(loopback_only(), {});
      endpoints.push_back(manager.endpoint());
    }
    const Key key = Key::random();
    for (int rank = 0; rank < kRanks; ++rank) {
      managers_[rank].join(rank, key, endpoints, kind == "tls");
      const ConnectionScope scope = scope_of(rank, 7);
      if (kind == "shm")
        transports_[rank] = std::make_unique<ShmTransport>(scope, std::vector(kRanks, true));
      else if (kind.starts_with("ucx_"))
        transports_[rank] = make_ucx_transport(scope, ucx_, rank);
      else
        transports_[rank] = std::make_unique<TcpTransport>(scope, 0);
    }
  }

  std::unique_ptr<Transport>& operator[](int rank) { return transports_[rank]; }
  ZeroCopyTransport& zero_copy(int rank) {
    return *dynamic_cast<RemoteTransport&>(*transports_[rank]).zero_copy();
  }
  ConnectionScope scope_of(int rank, uint64_t group) {
    return {&managers_[rank], {group}, {0, 1, 2}};
  }
  const UcxConfig& ucx() const { return ucx_; }

  // Sends `text` from rank 0 to rank 1, and returns the first `count` bytes that rank 1 receives.
  std::string transfer(const std::string& text, size_t count) {
    std::string got(count, '\0');
    for (size_t sent = 0, received = 0; sent < text.size() || received < count;) {
      if (sent < text.size())
        sent += transports_[0]->send(1, {}, {&text[sent], text.size() - sent});
      if (received < count)
        received += transports_[1]->receive(0, &got[received], count - received);
      transports_[1]->arm(0, false);
    }
    return got;
  }

 private:
  UcxConfig ucx_;
  std::array<ConnectionManager, kRanks> managers_;
  std::array<std::unique_ptr<Transport>, kRanks> transports_;
};

// Whether a caller would wake within `time`. With no descriptor, a caller wakes by itself.
bool wakes(Transport::Wakeup wakeup, milliseconds time) {
  pollfd entry{wakeup.descriptor, wakeup.events, 0};
  return wakeup.descriptor < 0 || poll_for({&entry, 1}, time);
}

class Conformance : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam().starts_with("ucx_")) {
      SKIP_WITHOUT(ucx_layout(back_end_of(GetParam())));
    }
  }
  static void with_transports(const std::function<void(RankTransports&)>& body) {
    in_child([&] {
      RankTransports transports(GetParam());
      body(transports);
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

// Moves both streams between `rank` and `peer` in chunks of random sizes, a step at a time.
class DuplexTransfer {
 public:
  DuplexTransfer(Transport& transport, int rank, int peer)
      : transport_(transport),
        peer_(peer),
        random_(rank),
        out_(stream(rank, peer)),
        expected_(stream(peer, rank)) {}

  bool step() {
    if (sent_ == body_end_) {
      head_end_ = std::min<size_t>(sent_ + random_() % 20, kBytes);
      body_end_ = random_end(head_end_);
    }
    const size_t body = std::max(sent_, head_end_);
    if (sent_ < body_end_)
      sent_ += transport_.send(peer_, {&out_[sent_], body - sent_},
                               {out_.data() + body, body_end_ - body});
    if (received_ == receive_end_) receive_end_ = random_end(received_);
    if (received_ < receive_end_)
      received_ += transport_.receive(peer_, &in_[received_], receive_end_ - received_);
    EXPECT_TRUE(sent_ <= body_end_ && received_ <= receive_end_);
    return sent_ < kBytes || received_ < kBytes;
  }
  bool is_correct() const { return in_ == expected_; }

 private:
  size_t random_end(size_t at) {
    return std::min<size_t>(at + random_() % (1U << random_() % 20), kBytes);
  }

  Transport& transport_;
  int peer_;
  std::mt19937 random_;
  std::vector<char> out_, expected_, in_ = std::vector<char>(kBytes);
  size_t sent_ = 0, head_end_ = 0, body_end_ = 0, received_ = 0, receive_end_ = 0;
};

TEST_P(Conformance, KeepsEveryStreamWholeAndInOrder) {
  with_transports([](RankTransports& transports) {
    in_threads(kRanks, [&](int rank) {
      EXPECT_TRUE(transports[rank]->reaches((rank + 1) % kRanks));
      DuplexTransfer next(*transports[rank], rank, (rank + 1) % kRanks);
      DuplexTransfer previous(*transports[rank], rank, (rank + 2) % kRanks);
      for (bool busy = true; busy; std::this_thread::yield()) {
        busy = next.step();
        busy |= previous.step();
      }
      EXPECT_TRUE(next.is_correct() && previous.is_correct());
    });
  });
}

TEST_P(Conformance, NeverWaitsAndWakesASleeper) {
  with_transports([](RankTransports& transports) {
    std::vector<char> block(
        GetParam().starts_with("ucx_") ? 8 * kMiB : 64 * kMiB);  // More than the transport buffers.
    EXPECT_EQ(transports[2]->receive(0, block.data(), 1), 0);
    EXPECT_EQ(transports.transfer("hello", 5), "hello");
    // Each rank sleeps whenever it makes no progress.
    in_threads(2, [&](int rank) {
      std::vector<char> own(block.size());
      if (rank == 1) std::this_thread::sleep_for(100ms);
      for (size_t moved = 0; moved < own.size();) {
        const Transport::Wakeup wakeup = transports[rank]->arm(1 - rank, rank == 0);
        const size_t left = own.size() - moved;
        const size_t step = rank == 0 ? transports[0]->send(1, {}, {&own[moved], left})
                                      : transports[1]->receive(0, &own[moved], left);
        moved += step;
        ASSERT_TRUE(step > 0 || wakes(wakeup, 20s));
      }
    });
  });
}

// As after a call that failed, whose caller then reuses the buffer or frees it.
TEST_P(Conformance, ReadsNoBufferAfterItsSendIsGivenUp) {
  with_transports([](RankTransports& transports) {
    EXPECT_EQ(transports.transfer("hello", 5), "hello");
    std::vector<char> buffer = stream(0, 1);
    const size_t sent = transports[0]->send(1, {}, {buffer.data(), kBytes});
    std::ranges::fill(buffer, 0);

    std::vector<char> got(kBytes);
    size_t received = 0;
    while (received == 0 || received < sent) {
      transports[0]->arm(1, true);
      received += transports[1]->receive(0, &got[received], kBytes - received);
    }
    EXPECT_TRUE(std::equal(got.data(), got.data() + received, stream(0, 1).begin()));
  });
}

// Rank 1 waits for rank 2, which may itself be waiting for rank 0 to finish its send to rank 1.
TEST_P(Conformance, ARankThatAwaitsANewPeerHoldsUpNoSend) {
  with_transports([](RankTransports& transports) {
    EXPECT_EQ(transports.transfer("hello", 5), "hello");
    char byte = 0;
    do {
      transports[1]->arm(2, false);
      ASSERT_EQ(transports[1]->receive(2, &byte, 1), 0);
    } while (transports[0]->send(1, {}, {"!", 1}) == 0);
    while (transports[1]->receive(0, &byte, 1) == 0) transports[1]->arm(0, false);
    EXPECT_EQ(byte, '!');
  });
}

TEST_P(Conformance, GivesAPeersLastBytesAndThenItsLoss) {
  with_transports([](RankTransports& transports) {
    std::string got = transports.transfer("last bytes", 1);
    transports[0].reset();
    expect_error(ErrorCode::peer_lost, {}, [&] {
      for (char byte = 0;;) {
        wakes(transports[1]->arm(0, false), 1ms);
        if (transports[1]->receive(0, &byte, 1) == 1) got += byte;
      }
    });
    EXPECT_EQ(got, "last bytes");
  });
}

TEST_P(Conformance, HoldsBackASenderThatNobodyReads) {
  with_transports([](RankTransports& transports) {
    EXPECT_EQ(transports.transfer("hello", 5), "hello");
    const std::vector<char> block(kMiB);
    size_t sent = 0;
    for (int idle = 0; idle < 100; std::this_thread::sleep_for(idle > 0 ? 1ms : 0ms)) {
      transports[1]->arm(0, false);
      const size_t step = transports[0]->send(1, {}, {block.data(), block.size()});
      idle = step > 0 ? 0 : idle + 1;
      ASSERT_LT(sent += step, 256 * kMiB);
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Transports, Conformance,
                         testing::Values("shm", "tcp", "tls", "ucx_tcp", "ucx_cma", "ucx_polled",
                                         "ucx_verbs"),
                         [](const auto& info) { return info.param; });

// The contract of ZeroCopyTransport, through PostedMessage. Rank 0 sends to rank 1.
using ZeroCopy = Conformance;

PostedMessage post(RankTransports& transports, int rank, uint64_t key, std::vector<char>& buffer,
                   size_t size = kBytes) {
  return {transports.zero_copy(rank),
          1 - rank,
          rank == 0,
          key,
          std::as_writable_bytes(std::span(buffer)),
          size};
}

// Advances the messages for a while. One whose peer has cancelled may fail.
void advance_briefly(std::initializer_list<PostedMessage*> messages) {
  for (int turn = 0; turn < 100; ++turn, std::this_thread::sleep_for(1ms)) {
    for (PostedMessage* message : messages) {
      try {
        message->advance(0);
      } catch (const Error& error) {
        EXPECT_EQ(error.code(), ErrorCode::peer_lost);
      }
    }
  }
}

TEST_P(ZeroCopy, AMessagePassesThroughARingOfPieces) {
  with_transports([](RankTransports& transports) {
    std::vector<char> data = stream(0, 1);
    std::vector<char> ring(2 * thresholds.piece_bytes);
    std::vector<char> got(kBytes);
    PostedMessage send = post(transports, 0, 5, data);
    PostedMessage receive = post(transports, 1, 5, ring);
    for (size_t taken = 0; !send.done() || !receive.done() || taken < kBytes;) {
      send.advance(0);
      receive.advance(taken);
      const size_t size = std::min(receive.bytes_moved() - taken, thresholds.piece_bytes);
      std::memcpy(got.data() + taken, receive.at(taken), size);
      taken += size;
    }
    EXPECT_TRUE(got == data);
  });
}

// Both ends of a message that nobody has advanced yet. An earlier one has set UCX's paths up.
struct Unstarted {
  explicit Unstarted(RankTransports& transports)
      : send(post(transports, 0, 5, data)), receive(post(transports, 1, 5, got)) {
    PostedMessage first_send = post(transports, 0, 4, data);
    PostedMessage first_receive = post(transports, 1, 4, got);
    while (!first_send.done() || !first_receive.done()) {
      first_send.advance(0);
      first_receive.advance(0);
    }
    std::ranges::fill(got, 0);
  }
  bool nothing_arrived() const { return got == std::vector<char>(kBytes); }

  std::vector<char> data = stream(0, 1);
  std::vector<char> got = std::vector<char>(kBytes);
  PostedMessage send;
  PostedMessage receive;
};

TEST_P(ZeroCopy, AnotherKeyOrSizeWritesNothing) {
  with_transports([](RankTransports& transports) {
    Unstarted message(transports);
    PostedMessage other_key = post(transports, 1, 6, message.got);
    PostedMessage other_size = post(transports, 1, 5, message.got, kBytes - 1);
    advance_briefly({&message.send, &other_key, &other_size});
    EXPECT_EQ(message.send.bytes_moved(), 0);
    EXPECT_TRUE(message.nothing_arrived());
  });
}

// The sender stands still while the receiver asks for the data and then gives up.
TEST_P(ZeroCopy, NothingWritesToACancelledReceive) {
  in_child([] {
    set_variable("UCX_RNDV_SCHEME", "put_zcopy");  // Which must have no effect.
    RankTransports transports(GetParam());
    Unstarted message(transports);
    advance_briefly({&message.send});
    advance_briefly({&message.receive});
    EXPECT_FALSE(message.receive.done());
    transports.zero_copy(1).cancel();
    std::ranges::fill(message.got, 0);
    advance_briefly({&message.send});
    EXPECT_TRUE(message.nothing_arrived());
  });
}

// The receiver stands still while the sender gives up and reuses its buffer.
TEST_P(ZeroCopy, ACancelledSendCompletesNoReceive) {
  with_transports([](RankTransports& transports) {
    Unstarted message(transports);
    advance_briefly({&message.receive});
    advance_briefly({&message.send});
    transports.zero_copy(0).cancel();
    std::ranges::fill(message.data, 0);
    advance_briefly({&message.receive});
    EXPECT_FALSE(message.receive.done());
  });
}

TEST_P(ZeroCopy, ATrialPassesOnlyIfEveryRankTakesPart) {
  with_transports([](RankTransports& transports) {
    for (const int ranks : {kRanks, kRanks - 1}) {
      std::array<std::optional<RailTrial>, kRanks> trials;
      std::array<std::string, kRanks> failures;
      in_threads(ranks, [&](int rank) {
        trials[rank].emplace(transports.scope_of(rank, 10 + ranks), transports.ucx());
        failures[rank] = trials[rank]->run(2, ranks == kRanks ? 100s : 300ms);
      });
      if (ranks == kRanks)
        EXPECT_EQ(failures, decltype(failures)());
      else
        EXPECT_PRED_FORMAT2(testing::IsSubstring, "trial message to rank 2", failures[1]);
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Transports, ZeroCopy,
                         testing::Values("ucx_tcp", "ucx_cma", "ucx_polled", "ucx_verbs"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace tutti::test
