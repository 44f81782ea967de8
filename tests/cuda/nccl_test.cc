// The nccl route. On one GPU, NCCL before 2.30 takes ranks only as separate hosts.

#include "cuda/nccl/local_nccl.h"

#include <fstream>
#include <numeric>

#include "core/test_hooks.h"
#include "core/tuning_table.h"
#include "tests/cuda/kernels.h"
#include "tests/support/checks.h"
#include "tests/support/dispatches.h"
#include "tests/support/scenario.h"

namespace tutti::test {
namespace {

const TestLayout kNccl{"nccl", true, true, {.route = "nccl"}};

void as_separate_hosts(int process) {
  set_variable("NCCL_HOSTID", fmt::format("host{}", process));
  set_variable("NCCL_SOCKET_IFNAME", "lo");
  set_variable("NCCL_NET", "Socket");
}

class GpuNccl : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_GPU();
    if (!holds_in_child(cuda::can_load_nccl)) GTEST_SKIP() << "NCCL cannot be loaded";
  }
};

TEST_F(GpuNccl, MatchesTheReference) {
  for (const int ranks : {2, 3}) {
    run_ranks(
        kNccl, ranks,
        [](Communicator& comm) {
          const auto arena = Arena::make(kNccl, comm, 4 * kMiB);
          check_edge_values(comm, *arena, 100'003, true);
          check_random_scenarios(comm, *arena, comm.size(), 80, 100 * kKiB, true);
          check_replicas(comm, *arena, 2, 1003);
          for (const int replicas : {1, 3})
            check_extreme_averages(comm, *arena, 1003, replicas, false);
        },
        as_separate_hosts);
  }
}

TEST_F(GpuNccl, ATuningTableSendsSomeSizesToIt) {
  const TemporaryDirectory directory;
  const TestLayout tuned{"tuned", true, true, {.tuning = directory.path() / "table.json"}};
  std::ofstream(tuned.config.tuning)
      << TuningTable{{{2, 1, true, "allreduce", 100, RouteKind::nccl}}}.to_json();
  const Dispatches dispatches;
  run_ranks(
      dispatches.tracing(tuned), 2,
      [&](Communicator& comm) {
        const auto arena = Arena::make(tuned, comm, 4 * kMiB);
        for (const size_t count : {24, 25})
          check(comm, *arena, {.count = count, .exact_values = true});
        check_back_to_back(comm, *arena, 100);
      },
      as_separate_hosts);
  const std::vector<std::string> taken = dispatches.of(0);
  ASSERT_GE(taken.size(), 2);
  EXPECT_NE(taken[0], "nccl");
  EXPECT_EQ(taken[1], "nccl");
}

TEST_F(GpuNccl, ADisagreementIsNamedAndTheStreamDrains) {
  run_ranks(
      kNccl, 2,
      [](Communicator& comm) {
        const auto arena = Arena::make(kNccl, comm, 4 * kMiB);
        check(comm, *arena, {.count = 5, .exact_values = true});
        expect_error(ErrorCode::mismatch, {"count"}, [&] {
          comm.allreduce(arena->buffer<float>(0, 400'000 * (comm.rank() + 1UL)), arena->on_stream())
              .wait();
        });
        expect_error(ErrorCode::mismatch, {"count"}, [&] { arena->download(4); });
      },
      as_separate_hosts);
}

TEST_F(GpuNccl, ADisagreementThatNcclDoesNotNoticeFailsTheCallItself) {
  run_ranks(
      kNccl, 2,
      [](Communicator& comm) {
        const auto arena = Arena::make(kNccl, comm, kMiB);
        check(comm, *arena, {.count = 5, .exact_values = true});
        // The progress thread is held up, so NCCL finishes first.
        std::array<int, 1> value{};
        comm.allreduce(value, {.async = true,
                               .function = [](auto...) { std::this_thread::sleep_for(500ms); }});
        const Work work =
            comm.allreduce(arena->buffer<float>(0, 1000),
                           arena->on_stream({.op = comm.rank() == 0 ? Op::sum : Op::max}));
        expect_error(ErrorCode::mismatch, {"operation"}, [&] { work.wait(); });
      },
      as_separate_hosts);
}

TEST_F(GpuNccl, KeepsTheOrderOfThePerThreadStream) {
  run_ranks(
      kNccl, 2,
      [](Communicator& comm) {
        constexpr int kCount = 100'003;
        const auto arena = Arena::make(kNccl, comm, kMiB);
        check(comm, *arena, {.count = 5, .exact_values = true});
        int* image = arena->image_as<int>();
        for (int round = 0; round < 4; ++round) {
          std::iota(image, image + kCount, comm.rank() + round);
          launch_spin(comm.rank() == round % 2 ? 50ms : 0ms, cudaStreamPerThread);
          cuda::copy_to_device(arena->data, arena->image, 4 * kCount, cudaStreamPerThread);
          comm.allreduce(arena->buffer<int>(0, kCount), {.stream = cudaStreamPerThread});
          cuda::copy_to_host(arena->image, arena->data, 4 * kCount, cudaStreamPerThread);
          TUTTI_CHECK(cudaStreamSynchronize(cudaStreamPerThread));
          for (int i = 0; i < kCount; ++i) ASSERT_EQ(image[i], 2 * (i + round) + 1);
        }
      },
      as_separate_hosts);
}

TEST_F(GpuNccl, CombinesOneRanksGpus) {
  const auto can_simulate_several_gpus = [] {
    int version = 0;
    SharedLibrary("libnccl.so.2", "this test").find<int(int*)>("ncclGetVersion")(&version);
    return version >= 23000;
  };
  if (!holds_in_child(can_simulate_several_gpus))
    GTEST_SKIP() << "several ranks on one GPU need NCCL 2.30";
  TestLayout logged = kNccl;
  logged.config.log = "info";
  run_ranks(
      logged, 1,
      [](Communicator& comm) {
        constexpr size_t kCount = 100'003;
        std::vector<cuda::Stream> streams;
        std::vector<cuda::DeviceBuffer<float>> buffers;
        std::vector<Replica> replicas;
        while (replicas.size() < 3)
          replicas.push_back({buffers.emplace_back(kCount, 0), streams.emplace_back(0)});
        std::vector<float> image(kCount);
        testing::internal::CaptureStderr();
        for (const bool broadcast : {false, true}) {
          for (size_t i = 0; i < 3; ++i) {
            for (size_t j = 0; j < kCount; ++j) image[j] = static_cast<float>(j * (i + 1));
            cuda::copy_to_device(buffers[i].data(), image.data(), kCount);
          }
          (broadcast ? comm.broadcast_multi(replicas, 0, 2)
                     : comm.allreduce_multi(replicas, {.op = Op::avg}))
              .wait();
          for (const auto& buffer : buffers) {
            cuda::copy_to_host(image.data(), buffer.data(), kCount);
            for (size_t j = 0; j < kCount; j += 97)
              ASSERT_EQ(image[j], static_cast<float>(j * (broadcast ? 3 : 2)));
          }
        }
        EXPECT_PRED_FORMAT2(testing::IsSubstring, "NCCL combines this rank's 3 replicas",
                            testing::internal::GetCapturedStderr());
      },
      [](int) {
        test_hooks.replicas_on_distinct_gpus = true;
        set_variable("NCCL_MULTI_RANK_GPU_ENABLE", "1");
        set_variable("NCCL_MAX_CTAS", "16");
        set_variable("CUDA_MODULE_LOADING", "EAGER");
      });
}

}  // namespace
}  // namespace tutti::test
