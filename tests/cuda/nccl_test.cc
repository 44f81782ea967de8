// The nccl route. The emulator's stand-in for NCCL can also be made to fail.

#include <fstream>
#include <numeric>

#include <tutti/cuda.h>

#include "core/test_hooks.h"
#include "core/tuning_table.h"
#include "tests/cuda/graph.h"
#include "tests/cuda/kernels.h"
#include "tests/cuda/machines.h"
#include "tests/cuda/nccl_layout.h"
#include "tests/support/dispatches.h"
#include "tests/support/scenario.h"

namespace tutti::test {
namespace {

class GpuNccl : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_GPU();
    SKIP_WITHOUT_NCCL();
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
  std::vector<std::string> taken = dispatches.of(0);
  std::erase(taken, "memory one-shot");  // The arena's barriers.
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

TEST_F(GpuNccl, TheKernelsOfFourThreadsFitOnOneGpu) {
  SKIP_UNLESS_NCCL_SHARES_A_GPU();
  TestLayout threads = kNccl;
  threads.processes = false;
  threads.config.timeout = 20s;  // NCCL sets the threads up one after another.
  run_ranks(
      threads, 4,
      [&](Communicator& comm) {
        const auto arena = Arena::make(threads, comm, 16 * kMiB);
        for (const size_t count : {1003, 1'000'003})
          check(comm, *arena, {.count = count, .exact_values = true, .seed = count});
      },
      [](int) {
        load_nccl();
        set_variable("NCCL_MULTI_RANK_GPU_ENABLE", "1");
        set_variable("NCCL_RUNTIME_CONNECT", "0");
        set_variable("CUDA_MODULE_LOADING", "EAGER");
      });
}

TEST_F(GpuNccl, CombinesOneRanksGpus) {
  SKIP_UNLESS_NCCL_SHARES_A_GPU();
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
        load_nccl();
        test_hooks.replicas_on_distinct_gpus = true;
        set_variable("NCCL_MULTI_RANK_GPU_ENABLE", "1");
        set_variable("NCCL_MAX_CTAS", "16");
        set_variable("CUDA_MODULE_LOADING", "EAGER");
      });
}

TEST_F(GpuNccl, CarriesMessagesAndAlltoallv) {
  const Dispatches dispatches;
  run_ranks(
      dispatches.tracing(kNccl), 3,
      [](Communicator& comm) {
        const auto arena = Arena::make(kNccl, comm, 4 * kMiB);
        check(comm, *arena, {.form = Form::alltoall, .count = 5001, .uneven = true});
        check_messages(comm, *arena, 6, 9000);
      },
      [](int process) {
        as_separate_hosts(process);
        shrink_chunks();
      });
  const std::vector<std::string> taken = dispatches.of(1);
  EXPECT_GE(std::count(taken.begin(), taken.end(), "nccl"), 7);
  for (const std::string& dispatch : taken)
    EXPECT_TRUE(dispatch == "nccl" || dispatch.starts_with("memory")) << dispatch;
}

TEST_F(GpuNccl, MessagesThatDifferAreNamed) {
  for (const bool in_tag : {false, true}) {
    run_ranks(
        kNccl, 2,
        [&](Communicator& comm) {
          const auto arena = Arena::make(kNccl, comm, kMiB);
          comm.prepare({cuda::current_device()});
          const char* expected =
              in_tag ? "expects f32 x 10 with tag 4" : "expects f32 x 12 with tag 3";
          expect_error(ErrorCode::mismatch, {"sends f32 x 10 with tag 3", expected}, [&] {
            if (comm.rank() == 0)
              comm.send(arena->buffer<float>(0, 10), 1, {.tag = 3});
            else
              comm.recv(arena->buffer<float>(0, in_tag ? 10 : 12), 0, {.tag = in_tag ? 4 : 3});
            comm.barrier();
          });
        },
        as_separate_hosts);
  }
}

TEST_F(GpuNccl, AMessageFromBeforeTheSetUpStillArrives) {
  const std::string log = logged_by([] {
    run_ranks(
        kNccl, 2,
        [](Communicator& comm) {
          const auto arena = Arena::make(kNccl, comm, kMiB);
          int* image = arena->image_as<int>();
          std::iota(image, image + 3, 10 * comm.rank());
          arena->upload(12);
          for (int i = 0; i < 3; ++i) {
            if (i == 2 - comm.rank()) comm.prepare({cuda::current_device()});
            const Buffer one = arena->buffer<int>(i, 1);
            comm.rank() == 0 ? comm.send(one, 1, arena->on_stream())
                             : comm.recv(one, 0, arena->on_stream());
          }
          arena->download(12);
          EXPECT_EQ(std::vector(image, image + 3), (std::vector{0, 1, 2}));
        },
        as_separate_hosts);
  });
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "call prepare() first", log);
}

TEST_F(GpuNccl, AGroupThatOnlySendsToOtherHostsIsToldToPrepare) {
  TestLayout hosts = kNccl;
  hosts.config.transport = "tcp";
  const std::string log = logged_by([&] {
    run_ranks(hosts, 2, [&](Communicator& comm) {
      const auto arena = Arena::make(hosts, comm, kMiB);
      *arena->image_as<int>() = 7 + comm.rank();
      arena->upload(4);
      const Buffer one = arena->buffer<int>(0, 1);
      comm.rank() == 0 ? comm.send(one, 1, arena->on_stream())
                       : comm.recv(one, 0, arena->on_stream());
      arena->download(4);
      EXPECT_EQ(*arena->image_as<int>(), 7);
    });
  });
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "call prepare() before the first", log);
}

class LimitedAllocator final : public cuda::Allocator {
 public:
  explicit LimitedAllocator(size_t limit) : limit_(limit) {}
  void* allocate(size_t bytes, int device, StreamView stream) override {
    if (bytes > limit_) throw_invalid("cannot allocate {} bytes", bytes);
    return inner_->allocate(bytes, device, stream);
  }
  void deallocate(void* data, size_t bytes, int device, StreamView stream) noexcept override {
    inner_->deallocate(data, bytes, device, stream);
  }

 private:
  size_t limit_;
  std::shared_ptr<Allocator> inner_ = cuda::allocator();
};

TEST_F(GpuNccl, TemporaryMemoryIsBoundedAndRunningOutIsACudaError) {
  run_ranks(
      kNccl, 3,
      [](Communicator& comm) {
        const auto arena = Arena::make(kNccl, comm, 4 * kMiB);
        cuda::set_allocator(std::make_shared<LimitedAllocator>(thresholds.nccl_copy_bytes));
        for (const size_t count : {101, 30'011}) {
          check(comm, *arena, {.form = Form::alltoall, .count = count, .in_place = true});
          for (const Form form : {Form::reduce, Form::reduce_scatter}) {
            for (const Op op : {Op::sum, Op::avg, Op::max})
              check(comm, *arena,
                    {.form = form, .op = op, .count = count, .scaled = true, .exact_values = true});
          }
        }
        if (comm.rank() == 1) cuda::set_allocator(std::make_shared<LimitedAllocator>(0));
        const Buffer parts = arena->buffer<int>(0, 300);
        expect_error(ErrorCode::cuda, {"cannot allocate"}, [&] {
          comm.barrier();  // Or rank 1's failure could reach a slower rank's last check.
          comm.alltoall(parts, parts);
        });
        expect_error(ErrorCode::cuda, {"cannot allocate"}, [&] { comm.barrier(); });
      },
      [](int process) {
        as_separate_hosts(process);
        shrink_chunks();
      });
}

// More calls than CUDA's queue holds wait behind a kernel whose peer never comes.
TEST_F(GpuNccl, AnAbortEndsManyQueuedCalls) {
  run_ranks(
      kNccl, 2,
      [](Communicator& world) {
        Communicator comm = world.split(0);
        const auto arena = Arena::make(kNccl, world, kMiB);
        check(comm, *arena, {.count = 5, .exact_values = true});
        if (comm.rank() == 0) {
          const std::jthread aborter([&] {
            std::this_thread::sleep_for(1s);
            comm.abort();
          });
          expect_error(ErrorCode::aborted, {}, [&] {
            while (true)
              comm.allreduce(arena->buffer<float>(0, 999),
                             arena->on_stream({.op = Op::avg, .scale = 2}));
          });
          arena->download(4);
        }
        // NCCL's kernel for each queued call spins a while before it sees the abort.
        world.barrier({.timeout = 60s});
      },
      as_separate_hosts);
}

class FailingNccl : public MachineTest {
  void SetUp() override {
    if (!is_emulated()) GTEST_SKIP() << "the stand-in for NCCL needs the emulator";
    MachineTest::SetUp();
  }
};

TEST_F(FailingNccl, ALateErrorEndsTheStreamsWaitAndIsNamedOnEveryRank) {
  run_on(
      "workstation", kNccl, 3,
      [](Communicator& comm) {
        const auto arena = Arena::make(gpu_processes(), comm, kMiB);
        check(comm, *arena, {.count = 5, .exact_values = true});
        expect_error(ErrorCode::cuda, {"NCCL has failed", "the stand-in's fault"}, [&] {
          comm.barrier();
          comm.allreduce({arena->data, 12345, DataType::u8}, arena->on_stream());
          cuda::synchronize(arena->stream());
          comm.check();
        });
      },
      [](int process) {
        load_nccl();
        if (process == 1) set_variable("STAND_IN_NCCL_FAULT", "later");
      });
}

// NCCL's abort returns only once the graphs with its calls are gone.
TEST_F(FailingNccl, ACallThrowsWhileAGraphLives) {
  run_ranks(
      kNccl, 2,
      [](Communicator& comm) {
        const auto arena = Arena::make(kNccl, comm, kMiB);
        comm.prepare({cuda::current_device()});
        const Graph graph(arena->stream().get(),
                          [&] { comm.allreduce(arena->buffer<int>(0, 9), arena->on_stream()); });
        expect_error(ErrorCode::cuda, {},
                     [&] { comm.allreduce(arena->buffer<uint8_t>(0, 12345)); });
      },
      [](int process) {
        load_nccl();
        if (process == 1) set_variable("STAND_IN_NCCL_FAULT", "launch");
      });
}

TEST_F(FailingNccl, WithoutASecondCommunicatorMessagesTakeTheirOwnWay) {
  const std::string log = logged_by([] {
    run_on(
        "workstation", kNccl, 3,
        [](Communicator& comm) {
          const auto arena = Arena::make(gpu_processes(), comm, kMiB);
          check(comm, *arena, {.count = 1001, .exact_values = true});
          check_messages(comm, *arena, 2, 500);
        },
        [](int process) {
          load_nccl();
          if (process == 1) set_variable("STAND_IN_NCCL_FAULT", "second init");
        });
  });
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "cannot make a second communicator: rank 1", log);
}

TEST_F(FailingNccl, AtSetUpAllRanksTakeAnotherRoute) {
  for (const std::string when : {"init", "first"}) {
    const std::string log = logged_by([&] {
      run_on(
          "workstation", gpu_processes(), 3,
          [](Communicator& comm) {
            check(comm, *Arena::make(gpu_processes(), comm, kMiB), {.count = 1001});
          },
          [&](int process) {
            load_nccl();
            test_hooks.lacks_pinned_memory = true;
            if (process == 2 || when == "init")
              set_variable("STAND_IN_NCCL_FAULT", process == 2 ? when : "waits");
          });
    });
    EXPECT_PRED_FORMAT2(testing::IsSubstring,
                        "falling back to the nccl route; the pinned route cannot be used", log);
    EXPECT_PRED_FORMAT2(testing::IsSubstring,
                        "falling back to the staged route; the nccl route cannot be used: rank 2",
                        log);
  }
}

}  // namespace
}  // namespace tutti::test
