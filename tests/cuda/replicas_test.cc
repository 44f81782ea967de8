// Several device buffers per rank.

#include <thread>

#include <tutti/cuda.h>

#include "core/types.h"
#include "cuda/kernels/grid_state_lease.h"
#include "tests/support/checks.h"

namespace tutti::test {
namespace {

class GpuReplicas : public testing::Test {
  void SetUp() override { SKIP_WITHOUT_GPU(); }
};

TEST_F(GpuReplicas, AnyNumberOfAnyFloatType) {
  for (const int ranks : {1, 2}) {
    run_ranks(layout("peer"), ranks, [](Communicator& comm) {
      const auto arena = Arena::make(layout("peer"), comm, 8 * kMiB);
      for (const int replicas : {1, 2, 8, 31, 32, 33, 70})
        check_replicas(comm, *arena, replicas, 1003);
      for (const DataType type : {DataType::f8e4m3, DataType::f8e5m2, DataType::f16, DataType::bf16,
                                  DataType::f32, DataType::f64}) {
        check_replicas(comm, *arena, 2, 50'001, type);
      }
    });
  }
}

// Each communicator's kernel claims tiles from a counter of its own, while GridStates are free.
TEST_F(GpuReplicas, LongKernelsOfManyCommunicatorsRunAtOnce) {
  TestLayout capped = layout("peer");
  capped.config.max_blocks = 3;
  const auto run_concurrently = [&](Communicator& comm) {
    std::vector<Communicator> lone;
    while (lone.size() < 4) lone.push_back(comm.split(0));
    in_threads(4, [&](int thread) {
      const auto arena = Arena::make(capped, lone[thread], 16 * kMiB);
      for (const DataType type : {DataType::f32, DataType::bf16, DataType::i8})
        check_replicas(lone[thread], *arena, 2 + thread, 400'009 + thread, type);
    });
  };
  run_ranks(
      capped, 1,
      [&](Communicator& comm) {
        run_concurrently(comm);
        const std::array<cuda::GridStateLease, cuda::LocalReduceArgs::kGridStates - 2> all_but_two;
        run_concurrently(comm);
      },
      shrink_chunks);
}

TEST_F(GpuReplicas, AreSentOverEachNic) {
  TestLayout two_nics = layout("staged");
  two_nics.config.interface = "lo,lo";
  run_ranks(
      two_nics, 3,
      [&](Communicator& comm) {
        check_replicas(comm, *Arena::make(two_nics, comm, kMiB), 2, 20'011);
      },
      shrink_chunks);
}

// Each buffer is written late on its own stream and read straight after, eagerly and from a graph.
TEST_F(GpuReplicas, FollowEachBuffersStream) {
  for (const int ranks : {1, 2}) {
    run_ranks(layout("peer"), ranks, [&](Communicator& comm) {
      constexpr size_t kCount = 300'001;
      constexpr int kReplicas = 3;
      std::vector<cuda::Stream> streams;
      std::vector<cuda::DeviceBuffer<int>> buffers;
      std::vector<cuda::PinnedBuffer<int>> images;
      std::vector<Replica> replicas;
      for (int i = 0; i < kReplicas; ++i) {
        const int device = (comm.rank() + i) % cuda::device_count();
        replicas.push_back({buffers.emplace_back(kCount, device), streams.emplace_back(device)});
        images.emplace_back(kCount);
      }
      const auto round = [&](int salt, const std::function<void()>& call) {
        for (int i = 0; i < kReplicas; ++i) {
          for (size_t j = 0; j < kCount; ++j)
            images[i][j] = static_cast<int>(j + salt) * (comm.rank() * kReplicas + i + 1);
          if (i == salt % kReplicas)
            TUTTI_CHECK(cudaLaunchHostFunc(
                streams[i].get(), [](void*) { std::this_thread::sleep_for(5ms); }, nullptr));
          cuda::copy_to_device(buffers[i].data(), images[i].data(), kCount, streams[i]);
        }
        call();
        const int all = ranks * kReplicas;
        comm.barrier();  // A copy that waits may hold up another thread's.
        for (int i = 0; i < kReplicas; ++i)
          cuda::copy_to_host(images[i].data(), buffers[i].data(), kCount, streams[i]);
        for (int i = 0; i < kReplicas; ++i) {
          streams[i].synchronize();
          for (size_t j = 0; j < kCount; j += 1000)
            ASSERT_EQ(images[i][j], static_cast<int>(j + salt) * (all * (all + 1) / 2)) << salt;
        }
      };
      const auto synchronize_all = [&] {
        for (const cuda::Stream& stream : streams) stream.synchronize();
      };
      comm.barrier();
      for (int salt = 0; salt < 3; ++salt) round(salt, [&] { comm.allreduce_multi(replicas); });
      round(3, [&] {
        synchronize_all();
        comm.allreduce_multi({{buffers[0]}, {buffers[1]}, {buffers[2]}});
      });

      cudaGraph_t graph = nullptr;
      cudaGraphExec_t replay = nullptr;
      const cuda::Event fork(streams[0].device());
      TUTTI_CHECK(cudaStreamBeginCapture(streams[0].get(), cudaStreamCaptureModeThreadLocal));
      fork.record(streams[0]);
      for (int i = 1; i < kReplicas; ++i) cuda::wait(streams[i], fork);
      comm.allreduce_multi(replicas);
      TUTTI_CHECK(cudaStreamEndCapture(streams[0].get(), &graph));
      TUTTI_CHECK(cudaGraphInstantiate(&replay, graph));
      comm.barrier();
      for (int salt = 4; salt < 7; ++salt) {
        round(salt, [&] {
          synchronize_all();
          TUTTI_CHECK(cudaGraphLaunch(replay, streams[0].get()));
          synchronize_all();
        });
      }
      comm.barrier();
    });
  }
}

}  // namespace
}  // namespace tutti::test
