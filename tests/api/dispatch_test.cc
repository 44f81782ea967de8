// Which route and algorithm a host call takes, as the trace and the debug log report it.

#include "core/types.h"
#include "tests/support/checks.h"
#include "tests/support/dispatches.h"

namespace tutti::test {
namespace {

using Texts = std::vector<std::string>;

// Rank 0's dispatches while `ranks` ranks run `body`.
Texts dispatched(const TestLayout& layout, int ranks,
                 const std::function<void(Communicator&, Arena&)>& body,
                 Memory memory = Memory::ordinary) {
  const Dispatches dispatches;
  run_ranks(dispatches.tracing(layout), ranks,
            [&](Communicator& comm) { body(comm, *Arena::make(layout, comm, 32 * kMiB, memory)); });
  return dispatches.of(0);
}

void small_and_large_allreduce(Communicator& comm, Arena& arena) {
  check(comm, arena, {.count = 7, .exact_values = true, .seed = 1});
  check(comm, arena, {.count = 1'000'003, .exact_values = true, .seed = 2});
}

TestLayout forcing(const char* name, const char* algorithm) {
  TestLayout forced = layout(name);
  forced.config.algorithm = algorithm;
  return forced;
}

TEST(Dispatch, TheMemoryRouteChoosesBySize) {
  EXPECT_EQ(dispatched(layout("memory"), 3, small_and_large_allreduce),
            (Texts{"memory one-shot", "memory two-shot"}));
  EXPECT_EQ(dispatched(layout("memory"), 3, small_and_large_allreduce, Memory::allocated),
            (Texts{"memory one-shot", "memory zero-copy"}));
}

// The large call has many chunks, and is listed once.
TEST(Dispatch, AForcedAlgorithmHoldsAtEverySize) {
  for (const auto& [name, algorithm, expected] :
       {std::array{"memory", "one-shot", "memory one-shot"},
        {"memory", "two-shot", "memory two-shot"},
        {"network_tcp", "ring", "network ring"},
        {"network_shm", "tree", "network tree"}}) {
    EXPECT_EQ(dispatched(forcing(name, algorithm), 3, small_and_large_allreduce),
              Texts(2, expected));
  }
}

TEST(Dispatch, ACallBetweenHostsListsItsStages) {
  const auto allreduce_and_alltoall = [](Communicator& comm, Arena& arena) {
    check(comm, arena, {.count = 7, .exact_values = true});
    check(comm, arena, {.form = Form::alltoall, .count = 7});
  };
  EXPECT_EQ(dispatched(forcing("simulated_hosts", "ring"), 5, allreduce_and_alltoall),
            (Texts{"network hierarchical", "memory one-shot", "network ring", "network direct"}));
}

TEST(Dispatch, AsyncCallsMessagesAndLoneRanksAreListed) {
  const auto async_call = [](Communicator& comm, Arena& arena) {
    check(comm, arena, {.count = 7, .async = true});
  };
  EXPECT_EQ(dispatched(layout("memory"), 3, async_call), Texts{"memory one-shot"});
  EXPECT_EQ(dispatched(layout("memory"), 1, async_call), Texts{"local"});

  const auto message = [](Communicator& comm, Arena& arena) {
    const Buffer buffer = arena.buffer<int>(0, 7);
    comm.rank() == 0 ? comm.send(buffer, 1) : comm.recv(buffer, 0);
  };
  EXPECT_EQ(dispatched(layout("memory"), 2, message), Texts{"memory"});
  EXPECT_EQ(dispatched(layout("network_tcp"), 2, message), Texts{"network"});

  const auto to_itself = [](Communicator& comm, Arena& arena) {
    comm.exchange({{arena.buffer<int>(0, 7), comm.rank()}},
                  {{arena.buffer<int>(7, 7), comm.rank()}});
  };
  EXPECT_EQ(dispatched(layout("network_tcp"), 2, to_itself), Texts{"local"});
}

TEST(Dispatch, TheDebugLogDescribesCountsAndReplicasInWords) {
  TestLayout logged = layout("memory_processes");
  logged.config.log = "debug";
  run_ranks(logged, 3, [&](Communicator& comm) {
    std::vector<float> one(3);
    std::vector<float> other(3);
    testing::internal::CaptureStderr();
    comm.alltoallv(one, other, {1, 1, 1}, {1, 1, 1});
    comm.allreduce_multi({{one}, {other}});
    comm.allreduce_multi({{one}, {other}}, {.op = Op::avg});
    const std::string log = testing::internal::GetCapturedStderr();
    for (const char* words :
         {"(alltoall: f32, a count for each peer)", "(allreduce: f32 x 3, sum, with replicas)",
          "(allreduce: f32 x 3, avg, with 2 replica(s))"})
      EXPECT_NE(log.find(words), std::string::npos) << log;
  });
}

TEST(Dispatch, OnlyTheDebugLogNamesEachCall) {
  for (const std::string level : {"debug", "info"}) {
    TestLayout logged = layout("memory_processes");
    logged.config.log = level;
    run_ranks(logged, 3, [&](Communicator& comm) {
      std::vector<int> values(7);
      testing::internal::CaptureStderr();
      comm.allreduce(values);
      const std::string log = testing::internal::GetCapturedStderr();
      EXPECT_EQ(log.find("(allreduce: i32 x 7, sum) takes route memory, algorithm one-shot") !=
                    std::string::npos,
                level == "debug")
          << log;
    });
  }
}

}  // namespace
}  // namespace tutti::test
