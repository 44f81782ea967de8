// Messages whose timeout is deferred, finalize, subtypes, and a subgroup's own timeout.

#include <numeric>

#include "tests/support/ranks.h"

namespace tutti::test {
namespace {

class Deferred : public LayoutTest {};

Options deferred(int tag, milliseconds timeout = {}) {
  return {.async = true, .timeout = timeout, .tag = tag, .defer_timeout = true};
}

std::vector<int> counting_from(int first, size_t count) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

TEST_P(Deferred, ATimeoutRunsOnlyOnceItIsSet) {
  run_ranks(GetParam(), 3, [](Communicator& comm) {
    std::array<int, 3> values{};
    const Error error = expect_error(ErrorCode::timeout, {"has waited 300ms"}, [&] {
      if (comm.rank() == 0) {
        const Work early = comm.recv(values[0], 1, deferred(0, 50ms));
        const Work endless = comm.recv(values[1], 2, deferred(1, 50ms));
        const Work last = comm.recv(values[2], 2, deferred(2, 50ms));
        endless.set_timeout(milliseconds::max());
        early.wait();
        EXPECT_EQ(values[0], 17);
        last.set_timeout(300ms);
        last.wait();
      } else if (comm.rank() == 1) {
        std::this_thread::sleep_for(700ms);
        comm.send(values[0] = 17, 0);
      }
      for (;; std::this_thread::sleep_for(10ms)) comm.check();
    });
    EXPECT_EQ(error.ranks(), std::vector{2});
  });
}

TEST_P(Deferred, APeerThatLeavesIsAnErrorOnlyOnceWatched) {
  run_ranks(GetParam(), 2, [](Communicator& parent) {
    std::optional comm(parent.split(0));
    int value = 0;
    if (comm->rank() == 1) comm.reset();
    const Work work = comm ? comm->recv(value, 1, deferred(0)) : Work();
    parent.barrier();
    if (!comm) return;
    std::this_thread::sleep_for(700ms);
    EXPECT_NO_THROW(comm->check());
    work.set_timeout(milliseconds::max());
    expect_error(ErrorCode::mismatch, {"closed the communicator"}, [&] { work.wait(); });
  });
}

TEST_P(Deferred, FinalizeCancelsReceivesAndDeliversSends) {
  run_ranks(GetParam(), 3, [](Communicator& parent) {
    constexpr size_t kCount = 100'003;
    Communicator comm = parent.split(0);
    std::array<int, 3> values{0, 0, 40 + comm.rank()};
    std::vector<int> data = counting_from(comm.rank(), kCount);
    const Work named = comm.recv(values[0], (comm.rank() + 1) % 3, deferred(5));
    const Work any = comm.recv(values[1], any_source, deferred(6));
    if (comm.rank() == 0) {
      // An ordinary receive behind a cancelled one still gets its message.
      comm.recv(values[2], 1, {.async = true, .tag = 5});
      comm.send(data, 1, deferred(7));
      named.then([&](const Error*) { parent.send(values[0], 1); });
    } else if (comm.rank() == 1) {
      parent.recv(values[2], 0);  // Rank 0 is in finalize.
      comm.recv(data, 0, {.tag = 7});
      comm.send(values[2] = 41, 0, {.tag = 5});
    }
    comm.finalize();
    EXPECT_NO_THROW(comm.check());
    for (const Work& work : {named, any})
      expect_error(ErrorCode::aborted, {"before a send matched"}, [&] { work.wait(); });
    EXPECT_EQ(values[2], comm.rank() < 2 ? 41 : 42);
    EXPECT_EQ(data, counting_from(comm.rank() < 2 ? 0 : 2, kCount));
  });
}

TEST_P(Deferred, AbortEndsFinalize) {
  run_ranks(GetParam(), 2, [](Communicator& parent) {
    Communicator comm = parent.split(0);
    if (comm.rank() == 0) {
      const std::vector<int> data(100'003);
      const Work sent = comm.send(data, 1, deferred(0));
      const std::jthread aborter([&] {
        std::this_thread::sleep_for(100ms);
        comm.abort();
      });
      comm.finalize();
      expect_error(ErrorCode::aborted, {"rank 0 aborted"}, [&] { sent.test(); });
    }
    parent.barrier();
  });
}

TEST_P(Deferred, SubtypesMustAgree) {
  run_ranks(GetParam(), 3, [](Communicator& parent) {
    std::array<uint8_t, 5> bytes{};
    bytes.fill(parent.rank());
    parent.broadcast(bytes, 2, {.subtype = 9});
    EXPECT_EQ(bytes[4], 2);
    const Options own{.subtype = static_cast<uint16_t>(parent.rank() == 1 ? 7 : 9)};
    Communicator first = parent.split(0);
    Communicator second = parent.split(0);
    const Error error = expect_error(ErrorCode::mismatch, {"type", "subtype 7"}, [&] {
      first.broadcast(bytes, 0, own);
      first.barrier();
    });
    EXPECT_EQ(error.ranks(), std::vector{1});
    expect_error(ErrorCode::mismatch, {"subtype 7", "subtype 9"}, [&] {
      if (second.rank() == 0) second.send(bytes, 1, own);
      if (second.rank() == 1) second.recv(bytes, 0, own);
      second.barrier();
    });
    parent.barrier();
  });
}

TEST_P(Deferred, ASubgroupHasItsOwnTimeoutAndNeedsNoIdleParent) {
  run_ranks(GetParam(), 2, [](Communicator& parent) {
    // Rank 0 is inside a blocking call of the parent while it makes the subgroup.
    std::jthread caller;
    if (parent.rank() == 0) {
      caller = std::jthread([&] { parent.barrier(); });
      std::this_thread::sleep_for(50ms);
    }
    Communicator child = parent.subgroup_with_timeout({1, 0}, 1500ms);
    if (parent.rank() == 0) {
      expect_error(ErrorCode::timeout, {"has waited 1500ms"}, [&] { child.barrier(); });
      return;
    }
    expect_error(ErrorCode::timeout, {}, [&] {
      for (;; std::this_thread::sleep_for(10ms)) child.check();
    });
    parent.barrier();
  });
}

INSTANTIATE_TEST_SUITE_P(Host, Deferred,
                         testing::Values(layout("memory_processes"), layout("network_tcp")),
                         testing::PrintToStringParamName());

TEST(DeferredAlone, BadArgumentsAreRefused) {
  Communicator comm = Communicator::from_environment();
  int value = 0;
  expect_error(ErrorCode::invalid_argument, {"needs async"},
               [&] { comm.recv(value, 0, {.defer_timeout = true}); });
  expect_error(ErrorCode::invalid_argument, {"negative"},
               [&] { comm.subgroup_with_timeout({0}, -1ms); });
  const Work work = comm.recv(value, 0, deferred(0));
  expect_error(ErrorCode::invalid_argument, {"positive"}, [&] { work.set_timeout(0ms); });
  work.set_timeout(50ms);
  expect_error(ErrorCode::timeout, {}, [&] { work.wait(); });
}

}  // namespace
}  // namespace tutti::test
