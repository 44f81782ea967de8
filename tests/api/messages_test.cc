// Host messages: many at once, fairness between senders, and peers that die or exit.

#include <unistd.h>

#include <csignal>
#include <numeric>

#include "core/clock.h"
#include "tests/support/network.h"
#include "tests/support/ranks.h"

namespace tutti::test {
namespace {

class Messages : public LayoutTest {
 protected:
  static TestLayout processes() {
    TestLayout layout = as_processes(GetParam());
    layout.config.timeout = 30s;
    return layout;
  }
};

// Keeps a healthy rank busy until the communicator fails.
void keep_busy(Communicator& comm, const std::function<void()>& step = {}) {
  for (;; std::this_thread::sleep_for(20ms)) {
    comm.check();
    if (step) step();
  }
}

TEST_P(Messages, AnOpenReceiveHidesNoDeath) {
  for (const bool chatters : {false, true}) {
    run_ranks(processes(), 3,
              [&](Communicator& comm) {
                if (comm.rank() == 2) die();
                std::array<int, 3> values{};
                const Error error = expect_error(ErrorCode::peer_lost, {"lost rank 2"}, [&] {
                  if (comm.rank() == 1)
                    keep_busy(comm,
                              [&] { chatters ? comm.send(values[0], 0, {.tag = 5}) : Work(); });
                  comm.recv(values[1], 1, {.async = true, .tag = 99});
                  comm.recv(values[2], 2);
                });
                EXPECT_EQ(error.ranks(), std::vector{2});
              },
              {}, {2});
  }
}

TEST_P(Messages, EachWaitHasItsOwnDeadline) {
  run_ranks(processes(), 3, [](Communicator& comm) {
    std::array<int, 3> values{};
    const Error error = expect_error(ErrorCode::timeout, {"has waited 500ms", "tag 7"}, [&] {
      // Rank 2's other messages are no progress.
      if (comm.rank() == 2) keep_busy(comm, [&] { comm.send(values[0], 0, {.tag = 5}); });
      if (comm.rank() == 1) keep_busy(comm);
      for (const int peer : {1, 2}) comm.recv(values[peer], peer, {.async = true, .tag = 99});
      comm.recv(values[0], 2, {.timeout = 500ms, .tag = 7});
    });
    EXPECT_EQ(error.ranks(), std::vector{2});
  });
}

TEST_P(Messages, ALateRankWithAnOpenReceiveIsStillLate) {
  run_ranks(processes(), 3, [](Communicator& comm) {
    int control = 0;
    const Error error = expect_error(ErrorCode::timeout, {}, [&] {
      comm.recv(control, (comm.rank() + 1) % 3, {.async = true});
      if (comm.rank() == 1) keep_busy(comm);
      comm.barrier({.timeout = 1s});
    });
    EXPECT_EQ(error.ranks(), std::vector{1}) << error.what();
  });
}

TEST_P(Messages, ManyOpenOnesMatchInAnyOrderAndOutliveTheirSender) {
  static constexpr int kCount = scaled_down(100'000);
  run_ranks(processes(), 2, [](Communicator& comm) {
    std::vector<int> values(kCount, -1);
    std::vector<Work> works;
    if (comm.rank() == 0) std::iota(values.begin(), values.end(), 0);
    for (int i = 0; i < kCount; ++i) {
      // The receiver asks for the last first, and for every third from any source.
      const int index = comm.rank() == 0 ? i : kCount - 1 - i;
      works.push_back(comm.rank() == 0 ? comm.send(values[index], 1, {.async = true, .tag = index})
                                       : comm.recv(values[index], i % 3 == 0 ? any_source : 0,
                                                   {.async = true, .tag = index}));
    }
    for (const Work& work : works) work.wait();
    for (int i = 0; i < kCount; ++i) ASSERT_EQ(values[i], i);
  });
}

TEST_P(Messages, AMessageTakesTheOldestReceiveThatFits) {
  run_ranks(processes(), 2, [](Communicator& comm) {
    std::array<int, 4> values{};
    std::vector<Receive> receives;
    for (int i = 0; i < 4 && comm.rank() == 1; ++i)
      receives.push_back({values[i], i == 1 || i == 2 ? any_source : 0});
    const Work work = comm.exchange({}, receives, {.async = true});
    comm.barrier();
    for (int i = 1; i <= 4 && comm.rank() == 0; ++i) comm.send(i, 1);
    work.wait();
    if (comm.rank() == 1) {
      EXPECT_EQ(values, (std::array{1, 2, 3, 4}));
    }
  });
}

// Blocking calls with nothing else open take a shortcut, which must match as the long way does.
TEST_P(Messages, ShortOnesKeepTheirOrderWhetherOrNotTheyWereReadAhead) {
  run_ranks(processes(), 3, [](Communicator& comm) {
    const int next = (comm.rank() + 1) % 3;
    const int previous = (comm.rank() + 2) % 3;
    // Enough to use up the sender's credit, and to wrap the ring.
    for (int round = 0; round < scaled_down(600); ++round) {
      const auto message = [&](int rank, int index) {
        std::vector<int> values(round * 7 % 601);
        std::iota(values.begin(), values.end(), round * 100 + rank * 10 + index);
        return values;
      };
      const std::array in{message(comm.rank(), 0), message(comm.rank(), 1),
                          message(comm.rank(), 2)};
      std::vector out(3, std::vector<int>(in[0].size()));
      const std::vector<Send> sends{{in[0], next, 5}, {in[1], next, 6}, {in[2], next, 5}};
      if (round % 3 == 0) {
        const Work work = comm.exchange(
            sends, {{out[0], previous, 5}, {out[1], previous, 6}, {out[2], previous, 5}});
        ASSERT_EQ(work.source(), any_source);
      } else {
        const Work sending = comm.exchange(sends, {}, {.async = true});
        for (const int index : round % 3 == 1 ? std::array{0, 1, 2} : std::array{1, 0, 2})
          ASSERT_EQ(comm.recv(out[index], previous, {.tag = 5 + index % 2}).source(), previous);
        sending.wait();
      }
      for (int index = 0; index < 3; ++index) ASSERT_EQ(out[index], message(previous, index));
    }
  });
}

TEST_P(Messages, AShortOneThatHasArrivedIsStillChecked) {
  for (const int fault : {0, 1, 2}) {
    run_ranks(processes(), 2, [&](Communicator& comm) {
      std::array<int, 3> values{};
      std::array<float, 3> floats{};
      comm.exchange({{values[0], 1 - comm.rank()}}, {{values[1], 1 - comm.rank()}});
      if (comm.rank() == 0) comm.send(values, 1);
      expect_error(ErrorCode::mismatch, {"a send and its receive differ"}, [&] {
        comm.barrier();
        if (comm.rank() == 0) keep_busy(comm);
        if (fault == 0) comm.recv(floats, 0);
        if (fault == 1) comm.recv({values.data(), 2}, 0);
        if (fault == 2) comm.recv(values, 0, {.subtype = 1});
      });
    });
  }
}

TEST_P(Messages, TheWorkOfABlockingCallReportsALaterFailure) {
  run_ranks(processes(), 2, [](Communicator& comm) {
    int value = 0;
    // The first message sets the pair up, and the second can take the shortcut.
    std::array<Work, 2> works;
    for (Work& work : works) work = comm.rank() == 0 ? comm.send(value, 1) : comm.recv(value, 0);
    expect_error(ErrorCode::aborted, {}, [&] {
      comm.barrier();
      if (comm.rank() == 0) comm.abort();
      keep_busy(comm);
    });
    for (const Work& work : works) expect_error(ErrorCode::aborted, {}, [&] { work.wait(); });
  });
}

TEST_P(Messages, AnySourceServesSendersRoundRobin) {
  // Once with the messages still in their streams, and once read ahead as unexpected ones.
  for (const bool reads_ahead : {false, true}) {
    run_ranks(processes(), 5, [&](Communicator& comm) {
      int value = 0;
      for (int peer = 1; peer < 5; ++peer) {
        if (comm.rank() == 0) comm.recv(value, peer, {.tag = 1});
        if (comm.rank() == peer) comm.send(value, 0, {.tag = 1});
      }
      for (int i = 0; i < 50 && comm.rank() > 0; ++i) comm.send(i, 0);
      if (comm.rank() == 1) comm.send(value, 0, {.tag = 2});
      comm.barrier();
      if (comm.rank() > 0) return;
      if (reads_ahead) comm.recv(value, 1, {.tag = 2});
      std::this_thread::sleep_for(100ms);
      std::array<int, 5> served{};
      for (int i = 0; i < 200; ++i) {
        const int source = comm.recv(value, any_source).source();
        ASSERT_EQ(value, served.at(source)++);
        const auto [min, max] = std::minmax_element(served.begin() + 1, served.end());
        ASSERT_LE(*max - *min, 2);
      }
    });
  }
}

TEST_P(Messages, ABrokenConnectionIsAnErrorBeforeTheDeadline) {
  for (const int source : {1, any_source}) {
    run_ranks(processes(), 3, [&](Communicator& comm) {
      int value = 0;
      if (comm.rank() == 0) comm.recv(value, 1);
      if (comm.rank() == 1) comm.send(value, 0);
      comm.barrier();
      const Error error = expect_error(ErrorCode::peer_lost, {"lost the connection"}, [&] {
        if (comm.rank() == 0) comm.recv(value, source);
        std::this_thread::sleep_for(200ms);
        if (comm.rank() == 1) reset_connections();
        keep_busy(comm);
      });
      EXPECT_EQ(error.ranks(), (std::vector{0, 1}));
      expect_working(comm.shrink());
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Host, Messages, testing::Values(layout("memory"), layout("network_tcp")),
                         testing::PrintToStringParamName());

TEST(Host, WhatAnEndedRankSentArrivesHoweverLate) {
  SKIP_WITHOUT(layout("namespaces"));
  for (const bool closes : {true, false}) {
    // Ranks 0 and 1 share a host, so rank 1 tells rank 2 of rank 0's end at once.
    run_ranks(layout("namespaces"), 3, [&](Communicator& comm) {
      if (comm.rank() == 1) return std::this_thread::sleep_for(2s);
      std::vector<int> values(4000);
      const auto pass = [&] {
        comm.rank() == 0 ? comm.send(values, 2) : comm.recv(values, closes ? 0 : any_source);
      };
      pass();
      if (comm.rank() == 0) {
        // Small packets pass, such as the monitors', and large ones crawl.
        shell(
            "tc qdisc add dev eth0 root handle 1: htb default 1;"
            "tc class add dev eth0 parent 1: classid 1:1 htb rate 1gbit quantum 1500;"
            "tc class add dev eth0 parent 1: classid 1:2 htb rate 48kbit burst 1600 quantum 1500;"
            "tc filter add dev eth0 parent 1: u32 match u16 0 0xfc00 at 2 flowid 1:1;"
            "tc filter add dev eth0 parent 1: u32 match u16 0 0 at 2 flowid 1:2;"
            "ip link set eth0 gso_max_segs 1");
        std::iota(values.begin(), values.end(), 0);
      }
      pass();
      if (comm.rank() == 0 && !closes) _exit(0);
      EXPECT_EQ(values.back(), 3999);
    });
  }
}

// The sends fill more than the receiver's TCP window.
TEST(Host, AnEndedRanksSendsArriveThoughItLeftAMessageUnread) {
  for (const bool comes_first : {true, false}) {
    run_ranks(as_processes(layout("network_tcp")), 2, [&](Communicator& comm) {
      const pid_t own = getpid();
      pid_t other = 0;
      comm.exchange({{own, 1 - comm.rank()}}, {{other, 1 - comm.rank()}});
      if (comm.rank() == 1 && comes_first) comm.send(own, 0, {.tag = 9});
      comm.barrier();
      while (comm.rank() == 1 && kill(other, 0) == 0) std::this_thread::sleep_for(10ms);
      if (comm.rank() == 1 && !comes_first) comm.send(own, 0, {.tag = 9});
      for (int index = 0; index < 15; ++index) {
        std::vector<int> values(4000, comm.rank() == 0 ? index : -1);
        comm.rank() == 0 ? comm.send(values, 1) : comm.recv(values, 0);
        EXPECT_EQ(values.back(), index);
      }
      if (comm.rank() == 0) _exit(0);
    });
  }
}

TEST(Host, AReceiveMayOverlapNothingInALongExchange) {
  Communicator comm = Communicator::from_environment();
  std::vector<int> in(50'000);
  std::vector<int> out(in.size());
  std::iota(in.begin(), in.end(), 0);
  std::vector<Send> sends;
  std::vector<Receive> receives;
  for (size_t i = 0; i < in.size(); ++i) {
    sends.push_back({in[i], 0});
    receives.push_back({out[i], 0});
  }
  comm.exchange(sends, receives);
  EXPECT_EQ(out, in);
  expect_error(ErrorCode::invalid_argument, {"overlaps"}, [&] {
    comm.exchange({{in, 0}, {in[5], 0}}, {{in[40'000], 0}});
  });
  expect_error(ErrorCode::timeout, {}, [&] { comm.recv(out, 0, {.timeout = 50ms}); });
}

}  // namespace
}  // namespace tutti::test
