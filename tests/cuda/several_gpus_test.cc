// What only a machine with several GPUs reaches, on virtual GPUs.

#include <numeric>

#include <gtest/gtest-spi.h>
#include <tutti/cuda.h>

#include "core/test_hooks.h"
#include "cuda/runtime/device_memory.h"
#include "cuda/runtime/stream_mem_ops.h"
#include "tests/cuda/kernels.h"
#include "tests/cuda/machines.h"
#include "tests/support/dispatches.h"
#include "tests/support/model_checks.h"

namespace tutti::test {
namespace {

using SeveralGpus = MachineTest;

TEST_F(SeveralGpus, TheLayerFailsWhatSeparateGpusWouldRefuse) {
  in_child([] {
    use_virtual_machine("pcie");
    const cuda::Stream first(0);
    const cuda::Stream second(1);
    const cuda::Event event(0);
    cuda::DeviceBuffer<int> plain(8, 1);
    const auto pooled = cuda::allocate_temporary<int>(8, 0, first);
    const cuda::DeviceScope scope(0);
    const auto increment = [&](cudaStream_t stream) { launch_increment(plain.data(), 8, stream); };
    const auto copy = [&] {
      cudaMemcpyAsync(pooled.get(), plain.data(), 4, cudaMemcpyDefault, first.get());
    };
    EXPECT_NONFATAL_FAILURE(cudaEventRecord(event.get(), second.get()), "an event of device 0");
    EXPECT_NONFATAL_FAILURE(increment(second.get()), "while device 0 is current");
    EXPECT_NONFATAL_FAILURE(increment(first.get()), "to use memory of device 1");
    EXPECT_NONFATAL_FAILURE(copy(), "a copy of mapped memory");
    EXPECT_TRUE(cuda::enable_peer_access(0, 1));
    increment(first.get());
    copy();
    first.synchronize();
    { const cuda::DeviceScope unused(5); }
    EXPECT_NONFATAL_FAILURE(expect_no_stray_context(), "a stray context on device 5");
  });
}

TEST_F(SeveralGpus, ARankHasAContextOnlyOnItsOwnGpu) {
  for (const std::string& machine : kMachines) {
    run_on(machine, gpu_processes(), 3, [](Communicator& world) {
      {
        Communicator comm = world.split(0);
        for (const Memory memory : {Memory::ordinary, Memory::allocated, Memory::registered}) {
          const auto arena = Arena::make(gpu_processes(), comm, kMiB, memory);
          check_random_scenarios(comm, *arena, static_cast<uint64_t>(memory), 6, 50 * kKiB, false);
          check_messages(comm, *arena, 2, 3000);
        }
      }
      EXPECT_EQ(devices_with_context(), std::set{world.rank()});
    });
  }
}

TEST_F(SeveralGpus, EachProcessMaySeeOnlyItsOwn) {
  for (const std::string& machine : kMachines) {
    const Dispatches dispatches;
    run_on(
        machine, dispatches.tracing(gpu_processes()), 3,
        [](Communicator& comm) {
          const auto arena = Arena::make(gpu_processes(), comm, kMiB, Memory::registered);
          check(comm, *arena, {.count = 1001});
          check_random_scenarios(comm, *arena, 3, 8, 50 * kKiB, false);
          check_messages(comm, *arena, 2, 3000);
        },
        [](int process) { set_variable("CUDA_VISIBLE_DEVICES", std::to_string(7 - 3 * process)); });
    const std::vector<std::string> taken = dispatches.of(0);
    const auto takes = [&](const std::string& route) {
      return std::count(taken.begin(), taken.end(), route + " one-shot ll_sum") > 0;
    };
    EXPECT_TRUE((machine != "workstation" && takes("peer")) ||
                (machine != "nvlink" && takes("pinned")));
  }
}

// Five replicas on four GPUs, in every kind of memory or all from cudaMalloc.
class SpreadReplicas {
 public:
  SpreadReplicas(int first_device, size_t count, bool is_mixed) : count_(count) {
    for (const int offset : {0, 1, 2, 3, 1}) {
      const int device = first_device + offset;
      const cuda::Stream& stream = streams_.emplace_back(device);
      int* data = nullptr;
      if (is_mixed && offset == 2)
        data = (pooled_ = cuda::allocate_temporary<int>(count, device, stream)).get();
      else if (is_mixed && offset == 3)
        data = reinterpret_cast<int*>(mapped_.emplace(device, 4 * count).data());
      else
        data = plain_.emplace_back(count, device).data();
      list.push_back({{data, count}, stream});
    }
    synchronize();
  }

  void fill(int salt) const {
    std::vector<int> values(count_);
    for (int i = 0; i < kCount; ++i) {
      for (size_t j = 0; j < count_; ++j) values[j] = static_cast<int>(j + 1) * (salt + i);
      launch_on(i, [&] { launch_spin(i == salt % kCount ? 3ms : 0ms, streams_[i].get()); });
      cuda::copy_to_device(data(i), values.data(), count_, streams_[i]);
    }
  }
  void expect_multiples_of(int factor) const {
    std::vector<int> values(count_);
    for (int i = 0; i < kCount; ++i) {
      streams_[i].synchronize();
      cuda::copy_to_host(values.data(), data(i), count_);
      for (size_t j = 0; j < count_; ++j)
        ASSERT_EQ(values[j], static_cast<int>(j + 1) * factor) << "replica " << i << " at " << j;
    }
  }
  void synchronize() const {
    for (const cuda::Stream& stream : streams_) stream.synchronize();
  }

  // `calls` as a graph, which the first stream runs.
  std::shared_ptr<CUgraph_st> capture_all(const std::function<void()>& calls) const {
    const cuda::Event fork(streams_[0].device());
    return capture(streams_[0].get(), [&] {
      fork.record(streams_[0]);
      for (int i = 1; i < kCount; ++i) cuda::wait(streams_[i], fork);
      calls();
    });
  }

  static constexpr int kCount = 5;
  std::vector<Replica> list;

 private:
  int* data(int i) const { return static_cast<int*>(list[i].buffer.data()); }
  void launch_on(int i, const std::function<void()>& launch) const {
    const cuda::DeviceScope scope(streams_[i].device());
    launch();
  }

  size_t count_;
  std::vector<cuda::Stream> streams_;
  std::vector<cuda::DeviceBuffer<int>> plain_;
  std::unique_ptr<int[], cuda::Deleter> pooled_;
  std::optional<cuda::DeviceMemory> mapped_;
};

void check_spread_replicas(Communicator& comm, size_t count, bool is_mixed) {
  constexpr int kEach = SpreadReplicas::kCount;
  const SpreadReplicas replicas(4 * comm.rank(), count, is_mixed);
  const int all = kEach * comm.size();
  const int first = kEach * comm.rank();
  replicas.fill(first);
  comm.allreduce_multi(replicas.list);
  replicas.expect_multiples_of(all * (all - 1) / 2);
  replicas.fill(first + 1);
  comm.broadcast_multi(replicas.list, comm.size() - 1, 3);
  replicas.expect_multiples_of(all - 1);
  if (comm.size() > 1) return;

  cudaGraphExec_t replay = nullptr;
  const auto graph = replicas.capture_all([&] { comm.allreduce_multi(replicas.list); });
  TUTTI_CHECK(cudaGraphInstantiate(&replay, graph.get()));
  for (const int salt : {2, 3}) {
    replicas.fill(salt);
    replicas.synchronize();
    TUTTI_CHECK(cudaGraphLaunch(replay, replicas.list[0].stream.get()));
    replicas.expect_multiples_of(kEach * salt + kEach * (kEach - 1) / 2);
  }
}

TEST_F(SeveralGpus, ReplicasOfAnyKindOfMemoryOnAnyMachine) {
  for (const char* machine : {"nvlink", "workstation"}) {
    for (const int ranks : {1, 2}) {
      run_on(
          machine, gpu_processes(), ranks,
          [](Communicator& comm) {
            for (const bool is_mixed : {false, true}) {
              for (const size_t count : {3, 20'011}) check_spread_replicas(comm, count, is_mixed);
            }
          },
          shrink_chunks);
    }
  }
}

TEST_F(SeveralGpus, ReplicasOnMoreGpusThanMayBePeers) {
  run_on(
      "pcie", gpu_threads(), 1,
      [](Communicator& comm) {
        limit_virtual_peers(2);
        check_spread_replicas(comm, 20'011, false);
      },
      shrink_chunks);
}

TEST_F(SeveralGpus, ALoneRankCapturesCallsOnTwoGpus) {
  run_on("nvlink", gpu_threads(), 1, [](Communicator& comm) {
    const std::array streams{cuda::Stream(2), cuda::Stream(5)};
    const std::array events{cuda::Event(2), cuda::Event(5)};
    std::array buffers{cuda::DeviceBuffer<float>(1, 2), cuda::DeviceBuffer<float>(1, 5)};
    comm.prepare({2, 5});
    const auto graph = capture(streams[0].get(), [&] {
      events[0].record(streams[0]);
      cuda::wait(streams[1], events[0]);
      for (const int i : {0, 1, 0, 1})
        comm.allreduce(buffers[i], {.scale = 2 + i, .stream = streams[i]});
      events[1].record(streams[1]);
      cuda::wait(streams[0], events[1]);
    });
    float value = 1;
    for (auto& buffer : buffers) cuda::copy_to_device(buffer.data(), &value, 1);
    cudaGraphExec_t replay = nullptr;
    TUTTI_CHECK(cudaGraphInstantiate(&replay, graph.get()));
    TUTTI_CHECK(cudaGraphLaunch(replay, streams[0].get()));
    streams[0].synchronize();
    for (const int i : {0, 1}) {
      cuda::copy_to_host(&value, buffers[i].data(), 1);
      EXPECT_EQ(value, i == 0 ? 4 : 9);
    }
  });
}

TEST_F(SeveralGpus, ManagedMemoryIsOnTheGpuOfTheCallsStream) {
  run_on("nvlink", gpu_processes(), 2, [](Communicator& comm) {
    const cuda::DeviceScope scope(0);
    void* data = nullptr;
    TUTTI_CHECK(cudaMallocManaged(&data, 4000));
    auto* values = static_cast<int*>(data);
    std::iota(values, values + 1000, comm.rank());
    const cuda::Stream stream(3 + comm.rank());
    comm.allreduce({values, 1000}, {.stream = stream}).wait();
    for (int i = 0; i < 1000; ++i) ASSERT_EQ(values[i], 2 * i + 1);
  });
}

TEST_F(SeveralGpus, AFaultOnAnyReplicasGpuEndsTheCall) {
  run_on("nvlink", gpu_threads(), 1, [](Communicator& comm) {
    const SpreadReplicas replicas(0, 100, false);
    const cuda::DeviceScope scope(2);
    const cuda::Pinned<uint64_t> gate;
    comm.allreduce_multi(replicas.list).wait();
    // A GPU that has faulted runs nothing more.
    cuda::StreamMemOps().wait(*gate, 1).queue(replicas.list[2].stream.get());
    const Work work = comm.allreduce_multi(replicas.list);
    fault_virtual_gpu(2);
    const std::jthread rescue([&](const std::stop_token& stop) {
      for (int i = 0; i < 500 && !stop.stop_requested(); ++i) std::this_thread::sleep_for(10ms);
      cuda::write(*gate, 1);
    });
    expect_error(ErrorCode::cuda, {"GPU 2 has faulted"}, [&] { work.wait(); });
  });
}

TEST_F(SeveralGpus, AGpuWithoutCodeIsToldHowToBuildForIt) {
  run_on("nvlink", gpu_processes(), 2, [](Communicator& comm) {
    const cuda::Stream stream(comm.rank());
    if (comm.rank() == 1) hide_kernel_code();
    expect_error(ErrorCode::cuda, {"no code for GPU 1", "-DCMAKE_CUDA_ARCHITECTURES="},
                 [&] { comm.prepare({comm.rank()}); });
  });
}

// Block 1 takes only odd steps at a barrier, until its counter wraps to step 0. Its flag for even
// steps then still holds the 0 that it began with.
TEST_F(SeveralGpus, AnUntouchedFlagIsNoMismatch) {
  TestLayout two_blocks = gpu_threads();
  two_blocks.config.max_blocks = 2;
  run_on(
      "nvlink", two_blocks, 3,
      [&](Communicator& comm) {
        const auto arena = Arena::make(two_blocks, comm, kMiB);
        arena->hold_up(0ms);  // Loading a kernel waits for the other threads' kernels.
        comm.barrier();
        for (int call = 0; call < 33; ++call) {
          if (call == 32 && comm.rank() == 1) arena->hold_up(1500ms);
          check(comm, *arena, {.count = (call < 31 ? 24 : 8) * kKiB / 4});
        }
      },
      [](int) { test_hooks.thresholds.ll_bytes = 16 * kKiB; });
}

TEST_F(SeveralGpus, TheKernelsTakeSixteenRanks) {
  for (const auto& [ranks, route] : {std::pair{9, "peer"}, {16, "peer"}, {16, "pinned"}}) {
    const Dispatches dispatches;
    TestLayout layout = dispatches.tracing(gpu_threads());
    layout.config.route = route;
    layout.config.max_blocks = 2;
    layout.config.max_scratch_bytes = 120 * kMiB;
    run_on(
        "nvlink", layout, ranks,
        [&](Communicator& comm) {
          for (const Memory memory : {Memory::ordinary, Memory::allocated}) {
            const auto arena = Arena::make(layout, comm, kMiB, memory);
            check_random_scenarios(comm, *arena, comm.size() + static_cast<int>(memory), 16,
                                   60 * kKiB, false);
            check(comm, *arena, {.count = 20'003, .scaled = true});
            if (memory == Memory::ordinary) check_messages(comm, *arena, 2, 500);
          }
        },
        shrink_chunks);
    std::set<std::string> kernels{"simple", "dynamic", "sendrecv"};
    if (layout.config.route == "peer") kernels.insert("zero_copy");
    EXPECT_EQ(dispatches.kernels(ranks - 1), kernels);
    for (const std::string& dispatch : dispatches.of(ranks - 1))
      ASSERT_FALSE(dispatch.starts_with("staged")) << dispatch;
  }
}

TEST_F(SeveralGpus, TheRouteSuitsTheLinks) {
  const auto log_of = [](const std::string& machine, int ranks, int peer_slowdown = 1) {
    TestLayout layout = gpu_threads();
    layout.config.log = "info";
    return logged_by([&] {
      run_on(
          machine, layout, ranks,
          [&](Communicator& comm) {
            check(comm, *Arena::make(layout, comm, kMiB), {.count = 20'003});
          },
          [&](int) { test_hooks.peer_slowdown = peer_slowdown; });
    });
  };
  for (const auto& [log, words] :
       {std::pair{log_of("nvlink", 3), "the peer route: NVLink"},
        {log_of("pcie", 2), "the peer route: the GPUs are under one PCIe switch"},
        {log_of("pcie", 3, 0), "the peer route: the GPUs reach each other through a CPU; a trial"},
        {log_of("pcie", 3, 1000), "the pinned route: the GPUs reach each other through a CPU"},
        {log_of("workstation", 3), "the pinned route: some of the GPUs have no peer access"}}) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, log);
    EXPECT_PRED_FORMAT2(testing::IsNotSubstring, "warning", log);
  }
}

// The trial is an allreduce, whichever call has led to the set-up.
TEST_F(SeveralGpus, TheFirstCallMayBeOneForModels) {
  for (const bool is_norm : {false, true}) {
    run_on("pcie", gpu_threads(), 3, [&](Communicator& comm) {
      const auto arena = Arena::make(gpu_threads(), comm, kMiB);
      is_norm ? check_norm(comm, *arena, {.rows = 3, .row_length = 77})
              : check_dynamic(comm, *arena, {.max_count = 101});
    });
  }
}

// GPUs 0 and 1 are under one switch, and GPU 2 is under another.
TEST_F(SeveralGpus, MessagesAvoidACpuThatHasLostTheTrial) {
  for (const int peer : {1, 2}) {
    const Dispatches dispatches;
    run_on(
        "pcie", dispatches.tracing(gpu_threads()), 3,
        [&](Communicator& comm) {
          const auto arena = Arena::make(gpu_threads(), comm, kMiB);
          comm.prepare({comm.rank()});
          *arena->image_as<int>() = 7 + comm.rank();
          arena->upload(4);
          if (comm.rank() == 0) comm.send(arena->buffer<int>(0, 1), peer, arena->on_stream());
          if (comm.rank() == peer) comm.recv(arena->buffer<int>(0, 1), 0, arena->on_stream());
          arena->download(4);
          EXPECT_EQ(*arena->image_as<int>(), comm.rank() == peer ? 7 : 7 + comm.rank());
          comm.barrier();
        },
        [](int) { test_hooks.peer_slowdown = 1000; });
    const std::vector<std::string> taken = dispatches.of(0);
    EXPECT_EQ(
        std::count(taken.begin(), taken.end(), peer == 1 ? "peer sendrecv" : "pinned sendrecv"), 1)
        << testing::PrintToString(taken);
  }
}

}  // namespace
}  // namespace tutti::test
