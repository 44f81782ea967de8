// libtutti-nccl, through nccl.h alone. One thread drives three ranks, in groups.

#include <dlfcn.h>
#include <nccl.h>

#include <array>
#include <cstring>
#include <deque>
#include <filesystem>
#include <thread>

#include <gtest/gtest.h>
#include <tutti/cuda.h>
#include <tutti/tutti.h>

namespace {

using namespace tutti;
using testing::IsSubstring;
using Values = std::vector<int>;

#define OK(call) EXPECT_EQ(call, ncclSuccess) << ncclGetLastError(nullptr)

constexpr int kRanks = 3;
constexpr size_t kCount = 1001;
constexpr size_t kAll = kRanks * kCount;

int value(int rank, size_t index, int call) {
  return static_cast<int>((rank * 37 + index * 11 + static_cast<size_t>(call) * 5) % 23) - 9;
}

// The parameter says whether the buffers are on the GPU.
class Nccl : public testing::TestWithParam<bool> {
 protected:
  struct Rank {
    int number;
    ncclComm_t comm;
    cudaStream_t stream;
    int* in;
    int* out;
  };

  void SetUp() override {
    // NOLINTBEGIN(concurrency-mt-unsafe)
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    setenv("TUTTI_INTERFACE", "lo", 1);
    setenv("TUTTI_TIMEOUT", "30", 1);
    // NOLINTEND(concurrency-mt-unsafe)
    if (GetParam() && cuda::device_count() == 0) GTEST_SKIP() << "there is no GPU";
    std::array<ncclComm_t, kRanks> comms{};
    const std::array<int, kRanks> devices{};
    ASSERT_EQ(ncclCommInitAll(comms.data(), kRanks, devices.data()), ncclSuccess);
    for (int r = 0; r < kRanks; ++r) {
      int* data = GetParam() ? on_device_.emplace_back(2 * kAll, 0).data()
                             : on_host_.emplace_back(2 * kAll).data();
      ranks_.push_back(
          {r, comms[r], GetParam() ? streams_.emplace_back(0).get() : nullptr, data, data + kAll});
    }
  }
  void TearDown() override {
    for (const Rank& rank : ranks_) OK(ncclCommDestroy(rank.comm));
  }

  void copy(void* to, const void* from, size_t count) {
    if (!GetParam()) return void(std::memcpy(to, from, count * sizeof(int)));
    TUTTI_CHECK(cudaDeviceSynchronize());
    TUTTI_CHECK(cudaMemcpy(to, from, count * sizeof(int), cudaMemcpyDefault));
    TUTTI_CHECK(cudaDeviceSynchronize());
  }

  ncclResult_t in_group(const std::function<void(Rank&)>& call) {
    OK(ncclGroupStart());
    for (Rank& rank : ranks_) call(rank);
    return ncclGroupEnd();
  }

  void fill() {
    ++calls_;
    for (const Rank& rank : ranks_) {
      Values values(2 * kAll, -77);
      for (size_t i = 0; i < kAll; ++i) values[i] = input(rank.number, i);
      copy(rank.in, values.data(), values.size());
    }
  }

  using Reference = std::function<int(int rank, size_t index)>;
  void expect_outputs(size_t count, const Reference& reference, int* Rank::*where = &Rank::out) {
    for (const Rank& rank : ranks_) {
      Values found(count);
      Values expected(count);
      copy(found.data(), rank.*where, count);
      for (size_t i = 0; i < count; ++i) expected[i] = reference(rank.number, i);
      EXPECT_EQ(found, expected) << "call " << calls_ << ", rank " << rank.number;
    }
  }

  void expect_result(const std::function<ncclResult_t(Rank&)>& call, size_t count,
                     const Reference& reference, int* Rank::*where = &Rank::out) {
    fill();
    OK(in_group([&](Rank& rank) { OK(call(rank)); }));
    expect_outputs(count, reference, where);
  }

  static ncclResult_t allreduce(Rank& r, ncclRedOp_t op = ncclSum, size_t count = kCount) {
    return ncclAllReduce(r.in, r.out, count, ncclInt, op, r.comm, r.stream);
  }
  void expect_allreduce_works() {
    expect_result([](Rank& r) { return allreduce(r); }, kCount,
                  [&](int, size_t i) { return sum(i); });
  }

  // Rank 0 has a call open that nobody will answer. Without an abort, it would time out.
  void expect_abort_ends_it() {
    OK(ncclCommAbort(std::exchange(ranks_[0].comm, nullptr)));
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
    ncclResult_t error = ncclSuccess;
    while (error == ncclSuccess && std::chrono::steady_clock::now() < deadline)
      OK(ncclCommGetAsyncError(ranks_[1].comm, &error));
    EXPECT_EQ(error, ncclRemoteError);
    EXPECT_PRED_FORMAT2(IsSubstring, "rank 0 aborted", ncclGetLastError(nullptr));
  }

  int input(int rank, size_t index) const { return value(rank, index, calls_); }
  int sum(size_t index) const { return input(0, index) + input(1, index) + input(2, index); }

  std::vector<Rank> ranks_;

 private:
  int calls_ = 0;
  std::deque<Values> on_host_;
  std::deque<cuda::DeviceBuffer<int>> on_device_;
  std::deque<cuda::Stream> streams_;
};

TEST_P(Nccl, RunsReductions) {
  expect_allreduce_works();
  expect_result([](Rank& r) { return allreduce(r, ncclAvg); }, kCount,
                [&](int, size_t i) { return sum(i) / kRanks; });
  expect_result([](Rank& r) { return allreduce(r, ncclProd); }, kCount,
                [&](int, size_t i) { return input(0, i) * input(1, i) * input(2, i); });
  expect_result([](Rank& r) { return allreduce(r, ncclMin); }, kCount,
                [&](int, size_t i) {
                  return std::min({input(0, i), input(1, i), input(2, i)});
                });
  expect_result(
      [](Rank& r) {
        return ncclReduce(r.in, r.number == 1 ? r.out : nullptr, kCount, ncclInt, ncclSum, 1,
                          r.comm, r.stream);
      },
      kCount, [&](int rank, size_t i) { return rank == 1 ? sum(i) : -77; });
  expect_result(
      [](Rank& r) {
        return ncclReduceScatter(r.in, r.out, kCount, ncclInt, ncclSum, r.comm, r.stream);
      },
      kCount, [&](int rank, size_t i) { return sum(rank * kCount + i); });
}

TEST_P(Nccl, RunsDataMovementCalls) {
  const auto gathered = [&](int, size_t i) { return input(i / kCount, i % kCount); };
  const auto swapped = [&](int rank, size_t i) {
    return input(i / kCount, rank * kCount + i % kCount);
  };
  expect_result(
      [](Rank& r) { return ncclBroadcast(r.in, r.out, kCount, ncclInt, 2, r.comm, r.stream); },
      kCount, [&](int, size_t i) { return input(2, i); });
  expect_result(
      [](Rank& r) { return ncclAllGather(r.in, r.out, kCount, ncclInt, r.comm, r.stream); }, kAll,
      gathered);
  expect_result(
      [](Rank& r) { return ncclGather(r.in, r.out, kCount, ncclInt, 1, r.comm, r.stream); }, kAll,
      [&](int rank, size_t i) { return rank == 1 ? gathered(rank, i) : -77; });
  expect_result(
      [](Rank& r) { return ncclScatter(r.in, r.out, kCount, ncclInt, 1, r.comm, r.stream); },
      kCount, [&](int rank, size_t i) { return input(1, rank * kCount + i); });
  expect_result([](Rank& r) { return ncclAlltoAll(r.in, r.in, kCount, ncclInt, r.comm, r.stream); },
                kAll, swapped, &Rank::in);
  for (const auto where : {&Rank::out, &Rank::in}) {
    expect_result(
        [&](Rank& r) {
          ncclGroupStart();
          for (int peer = 0; peer < kRanks; ++peer) {
            OK(ncclSend(r.in + peer * kCount, kCount, ncclInt, peer, r.comm, r.stream));
            OK(ncclRecv(r.*where + peer * kCount, kCount, ncclInt, peer, r.comm, r.stream));
          }
          return ncclGroupEnd();
        },
        kAll, swapped, where);
  }
}

TEST_P(Nccl, ReceivesTwoMessagesIntoOneBuffer) {
  const auto after = [](int rank, int step) { return (rank + step) % kRanks; };
  expect_result(
      [&](Rank& r) {
        for (const int step : {1, 2}) {
          OK(ncclSend(r.in, kCount, ncclInt, after(r.number, step), r.comm, r.stream));
          OK(ncclRecv(r.out, kCount, ncclInt, after(r.number, step), r.comm, r.stream));
        }
        return ncclSuccess;
      },
      kCount, [&](int rank, size_t i) { return input(after(rank, 1), i); });
}

TEST_P(Nccl, PreMulSumUsesEachRanksScalar) {
  expect_result(
      [](Rank& r) {
        int scalar = r.number - 2;
        ncclRedOp_t op{};
        OK(ncclRedOpCreatePreMulSum(&op, &scalar, ncclInt, ncclScalarHostImmediate, r.comm));
        OK(allreduce(r, op));
        return ncclRedOpDestroy(op, r.comm);
      },
      kCount, [&](int, size_t i) { return -2 * input(0, i) - input(1, i); });
  if (!GetParam()) return;
  expect_result(
      [](Rank& r) {
        ncclRedOp_t op{};
        OK(ncclRedOpCreatePreMulSum(&op, r.in + 1, ncclInt, ncclScalarDevice, r.comm));
        return allreduce(r, op);
      },
      kCount,
      [&](int, size_t i) {
        return input(0, 1) * input(0, i) + input(1, 1) * input(1, i) + input(2, 1) * input(2, i);
      });
}

TEST_P(Nccl, RunsOnRegisteredWindows) {
  std::array<ncclWindow_t, kRanks> windows{};
  OK(in_group([&](Rank& r) {
    OK(ncclCommWindowRegister(r.comm, r.in, 2 * kAll * sizeof(int), &windows[r.number], 0));
  }));
  expect_allreduce_works();
  for (Rank& r : ranks_) OK(ncclCommWindowDeregister(r.comm, windows[r.number]));
  expect_allreduce_works();
}

TEST_P(Nccl, SplitsAndShrinks) {
  std::array<ncclComm_t, kRanks> children{};
  const auto expect_children = [&](int first, int second) {
    int number = -1;
    OK(ncclCommUserRank(children[second], &number));
    EXPECT_EQ(number, 1);
    expect_result(
        [&](Rank r) {
          r.comm = children[r.number];
          return r.comm == nullptr ? ncclSuccess : allreduce(r);
        },
        kCount,
        [&](int rank, size_t i) {
          return rank == first || rank == second ? input(first, i) + input(second, i) : -77;
        });
    for (ncclComm_t& child : children) OK(ncclCommDestroy(std::exchange(child, nullptr)));
  };
  OK(in_group([&](Rank& r) {
    OK(ncclCommSplit(r.comm, r.number == 1 ? NCCL_SPLIT_NOCOLOR : 4, -r.number, &children[r.number],
                     nullptr));
  }));
  expect_children(2, 0);
  for (const int flags : {NCCL_SHRINK_DEFAULT, NCCL_SHRINK_ABORT}) {
    if (flags == NCCL_SHRINK_ABORT) {
      OK(ncclCommAbort(std::exchange(ranks_[0].comm, nullptr)));
    }
    OK(in_group([&](Rank& r) {
      int excluded = 0;
      if (r.number == excluded) return;
      OK(ncclCommShrink(r.comm, &excluded, 1, &children[r.number], nullptr, flags));
    }));
    expect_children(1, 2);
    ncclResult_t state = ncclInternalError;
    OK(ncclCommGetAsyncError(ranks_[1].comm, &state));
    OK(state);
  }
}

TEST_P(Nccl, SplitsAfterARevokeAndWithAnotherConfig) {
  for (const Rank& r : ranks_) OK(ncclCommRevoke(r.comm, 0));
  std::vector<ncclComm_t> parents;
  OK(in_group([&](Rank& r) {
    ncclResult_t state = ncclInternalError;
    OK(ncclCommGetAsyncError(r.comm, &state));
    OK(state);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.maxCTAs = 1;
    OK(ncclCommSplit(parents.emplace_back(r.comm), 0, 0, &r.comm, &config));
  }));
  expect_allreduce_works();
  for (ncclComm_t parent : parents) OK(ncclCommDestroy(parent));
}

// Calls a function that is newer than nccl.h, as a program finds it that opens NCCL by name.
template <class... Arguments>
ncclResult_t call_by_name(const char* name, Arguments... arguments) {
  const auto alias = std::filesystem::read_symlink("/proc/self/exe").parent_path() /
                     "../lib/tutti-nccl/libnccl.so.2";
  EXPECT_NE(dlopen(alias.c_str(), RTLD_NOW), nullptr);
  void* function = dlsym(dlopen("libnccl.so.2", RTLD_NOW), name);
  if (function == nullptr) return ncclInternalError;
  return reinterpret_cast<ncclResult_t (*)(Arguments...)>(function)(arguments...);
}

TEST_P(Nccl, HasTheNamesThatProfilersCall) {
  int rank = -1;
  OK(pncclCommUserRank(ranks_[2].comm, &rank));
  EXPECT_EQ(rank, 2);
  for (const std::string name : {"ncclAllReduce", "ncclGetLastError", "ncclResetDebugInit",
                                 "ncclCommGrow", "ncclPutSignal", "ncclTeamWorld"}) {
    EXPECT_NE(dlsym(RTLD_DEFAULT, name.c_str()), nullptr) << name;
    EXPECT_EQ(dlsym(RTLD_DEFAULT, ("p" + name).c_str()), dlsym(RTLD_DEFAULT, name.c_str())) << name;
  }
}

TEST_P(Nccl, GrowsByARank) {
  std::array<ncclComm_t, kRanks> pair{};
  OK(in_group([&](Rank& r) {
    OK(ncclCommSplit(r.comm, r.number < 2 ? 0 : NCCL_SPLIT_NOCOLOR, 0, &pair[r.number], nullptr));
  }));
  for (const Rank& r : ranks_) OK(ncclCommDestroy(r.comm));
  ncclUniqueId id{};
  OK(call_by_name("ncclCommGetUniqueId", pair[1], &id));
  EXPECT_EQ(call_by_name("ncclCommGrow", pair[1], 2, &id, -1, &pair[2], nullptr),
            ncclInvalidArgument);
  OK(in_group([&](Rank& r) {
    OK(call_by_name("ncclCommGrow", pair[r.number], kRanks, r.number > 0 ? &id : nullptr,
                    r.number == 2 ? 2 : -1, &r.comm, nullptr));
  }));
  expect_allreduce_works();
  for (ncclComm_t comm : pair) OK(ncclCommDestroy(comm));

  // A size, a magic number and a version, and then the properties.
  std::array<int, 20> properties{};
  properties.fill(77);
  properties[0] = 18 * sizeof(int);
  properties[1] = 0;
  OK(call_by_name("ncclCommQueryProperties", ranks_[2].comm, properties.data()));
  EXPECT_EQ(std::tie(properties[4], properties[5], properties[8], properties[17], properties[18]),
            std::tuple(2, kRanks, 0, 0, 77));
}

TEST_P(Nccl, SuspendsResumesAndTakesACallsConfig) {
  OK(in_group([](Rank& r) { OK(call_by_name("ncclCommSuspend", r.comm, 1)); }));
  OK(in_group([](Rank& r) { OK(call_by_name("ncclCommResume", r.comm)); }));
  std::array<uint64_t, 9> config{sizeof config};
  const auto configured = [&](Rank& r) {
    return call_by_name("ncclAllReduceConfig", r.in, r.out, kCount, ncclInt, ncclSum, r.comm,
                        r.stream, config.data());
  };
  expect_result(configured, kCount, [&](int, size_t i) { return sum(i); });
  config.back() = 1;
  EXPECT_EQ(configured(ranks_[0]), ncclInvalidUsage);
  EXPECT_PRED_FORMAT2(IsSubstring, "launchCompletionEvent", ncclGetLastError(nullptr));
}

TEST_P(Nccl, RejectsBadCallsAndStaysUsable) {
  OK(in_group([](Rank&) {}));
  OK(in_group([](Rank& r) { OK(allreduce(r, ncclSum, 0)); }));
  EXPECT_EQ(ncclGroupEnd(), ncclInvalidUsage);
  EXPECT_EQ(in_group([](Rank& r) { allreduce(r, static_cast<ncclRedOp_t>(9)); }),
            ncclInvalidArgument);
  EXPECT_PRED_FORMAT2(IsSubstring, "op is unknown", ncclGetLastError(nullptr));
  int count = 0;
  EXPECT_EQ(ncclCommCount(reinterpret_cast<ncclComm_t>(&count), &count), ncclInvalidArgument);
  ncclComm_t comm = nullptr;
  EXPECT_EQ(ncclCommInitRank(&comm, 1, ncclUniqueId{"theirs"}, 0), ncclInvalidArgument);
  const auto create =
      reinterpret_cast<ncclResult_t (*)()>(dlsym(RTLD_DEFAULT, "ncclDevCommCreate"));
  EXPECT_EQ(create(), ncclInvalidUsage);
  EXPECT_PRED_FORMAT2(IsSubstring, "does not have ncclDevCommCreate", ncclGetLastError(nullptr));
  expect_allreduce_works();
}

TEST_P(Nccl, ReportsWhoDisagrees) {
  in_group([](Rank& r) { allreduce(r, ncclSum, r.number == 1 ? 7 : 8); });
  ncclCommFinalize(ranks_[0].comm);  // Waits for the stream.
  ncclResult_t error = ncclSuccess;
  OK(ncclCommGetAsyncError(ranks_[0].comm, &error));
  EXPECT_EQ(error, ncclInvalidUsage);
  EXPECT_PRED_FORMAT2(IsSubstring, "rank 1 (", ncclGetLastError(nullptr));
}

TEST_P(Nccl, AnAbortEndsAnotherThreadsWait) {
  std::thread waiting([rank = ranks_[0], other = ranks_[1].comm]() mutable {
    allreduce(rank);
    for (ncclResult_t error = ncclSuccess; error != ncclRemoteError;)
      OK(ncclCommGetAsyncError(other, &error));
  });
  std::this_thread::sleep_for(std::chrono::seconds(1));
  OK(ncclCommAbort(std::exchange(ranks_[0].comm, nullptr)));
  waiting.join();
  EXPECT_PRED_FORMAT2(IsSubstring, "rank 0 aborted", ncclGetLastError(nullptr));
}

TEST_P(Nccl, AnAbortEndsASplitAfterARevoke) {
  for (const Rank& r : ranks_) OK(ncclCommRevoke(r.comm, 0));
  std::array<ncclComm_t, kRanks> children{};
  OK(in_group([&](Rank& r) { OK(ncclCommSplit(r.comm, 0, 0, &children[r.number], nullptr)); }));
  for (ncclComm_t child : children) OK(ncclCommDestroy(child));
  std::thread waiting([&, comm = ranks_[0].comm] {
    EXPECT_EQ(ncclCommSplit(comm, 0, 0, children.data(), nullptr), ncclRemoteError);
  });
  std::this_thread::sleep_for(std::chrono::seconds(1));
  OK(ncclCommAbort(std::exchange(ranks_[0].comm, nullptr)));
  waiting.join();
  EXPECT_PRED_FORMAT2(IsSubstring, "rank 0 aborted", ncclGetLastError(nullptr));
}

TEST_P(Nccl, AnAbortBeforeTheConnectFailsIt) {
  ncclUniqueId id;
  OK(ncclGetUniqueId(&id));
  ncclComm_t comm = nullptr;
  OK(ncclGroupStart());
  OK(ncclCommInitRank(&comm, 1, id, 0));
  OK(ncclCommAbort(comm));
  EXPECT_EQ(ncclGroupEnd(), ncclRemoteError);
  EXPECT_PRED_FORMAT2(IsSubstring, "aborted", ncclGetLastError(nullptr));
  EXPECT_EQ(comm, nullptr);
}

TEST_P(Nccl, AnAbortWithNoCallOpenFailsNobody) {
  expect_allreduce_works();
  OK(ncclCommFinalize(ranks_[2].comm));
  EXPECT_EQ(allreduce(ranks_[2]), ncclInvalidArgument);
  OK(in_group([](Rank& r) {
    if (r.number == 1) return;
    OK(ncclCommAbort(std::exchange(r.comm, nullptr)));
  }));
  ncclResult_t error = ncclInternalError;
  OK(ncclCommGetAsyncError(ranks_[1].comm, &error));
  OK(error);
}

TEST_P(Nccl, StartsRanksFromAUniqueIdInAGroup) {
  ncclUniqueId id;
  OK(ncclGetUniqueId(&id));
  OK(in_group([&](Rank& r) {
    OK(ncclCommDestroy(r.comm));
    OK(ncclCommInitRank(&r.comm, kRanks, id, r.number));
  }));
  expect_allreduce_works();
}

using GpuNcclAbi = Nccl;

TEST_P(GpuNcclAbi, ReplaysGraphs) {
  for (Rank& r : ranks_) TUTTI_CHECK(cudaStreamBeginCapture(r.stream, cudaStreamCaptureModeGlobal));
  OK(in_group([](Rank& r) { OK(allreduce(r)); }));
  std::array<cudaGraph_t, kRanks> graphs{};
  std::array<cudaGraphExec_t, kRanks> replays{};
  for (Rank& r : ranks_) TUTTI_CHECK(cudaStreamEndCapture(r.stream, &graphs[r.number]));
  for (Rank& r : ranks_) TUTTI_CHECK(cudaGraphInstantiate(&replays[r.number], graphs[r.number]));
  for (int replay = 0; replay < 5; ++replay) {
    fill();
    for (Rank& r : ranks_) TUTTI_CHECK(cudaGraphLaunch(replays[r.number], r.stream));
    expect_outputs(kCount, [&](int, size_t i) { return sum(i); });
  }
}

TEST_P(GpuNcclAbi, AnAbortEndsAReceiveThatALaterCallHasPassed) {
  const cuda::Stream beside(0);
  expect_allreduce_works();
  const auto receive = [&] {
    return ncclRecv(ranks_[0].out + kCount, kCount, ncclInt, 1, ranks_[0].comm, beside.get());
  };
  OK(ncclGroupStart());  // A pair's first message blocks.
  OK(receive());
  OK(ncclSend(ranks_[1].in, kCount, ncclInt, 0, ranks_[1].comm, ranks_[1].stream));
  OK(ncclGroupEnd());
  TUTTI_CHECK(cudaDeviceSynchronize());
  OK(receive());
  OK(in_group([](Rank& r) { OK(allreduce(r)); }));
  for (const Rank& r : ranks_) TUTTI_CHECK(cudaStreamSynchronize(r.stream));
  expect_abort_ends_it();
}

TEST_P(GpuNcclAbi, AnAbortEndsAReplay) {
  for (Rank& r : ranks_) TUTTI_CHECK(cudaStreamBeginCapture(r.stream, cudaStreamCaptureModeGlobal));
  OK(in_group([](Rank& r) { OK(allreduce(r)); }));
  std::array<cudaGraph_t, kRanks> graphs{};
  for (Rank& r : ranks_) TUTTI_CHECK(cudaStreamEndCapture(r.stream, &graphs[r.number]));
  cudaGraphExec_t replay = nullptr;
  TUTTI_CHECK(cudaGraphInstantiate(&replay, graphs[0]));
  TUTTI_CHECK(cudaGraphLaunch(replay, ranks_[0].stream));
  expect_abort_ends_it();
}

TEST_P(GpuNcclAbi, NeverTakesTheNcclRoute) {
  const std::string invitation = Communicator::invite();
  const auto rank = [&](int number) {
    try {
      Communicator::connect(number, 2, invitation, {.route = "nccl"}).prepare({0});
      ADD_FAILURE() << "it took the route";
    } catch (const Error& error) {
      EXPECT_PRED_FORMAT2(IsSubstring, "libtutti-nccl stands in", error.what());
    }
  };
  const std::jthread other(rank, 1);
  rank(0);
}

INSTANTIATE_TEST_SUITE_P(Host, Nccl, testing::Values(false));
INSTANTIATE_TEST_SUITE_P(Gpu, Nccl, testing::Values(true));
INSTANTIATE_TEST_SUITE_P(Gpu, GpuNcclAbi, testing::Values(true));

}  // namespace
