// Faults that users of other libraries have met on GPUs.

#include <cmath>
#include <map>
#include <numeric>
#include <thread>

#include <tutti/cuda.h>

#include "core/test_hooks.h"
#include "cuda/runtime/driver.h"
#include "tests/cuda/graph.h"
#include "tests/support/checks.h"
#include "tests/support/dispatches.h"
#include "tests/support/reference.h"
#include "tests/virtual_gpus/virtual_gpus.h"

namespace tutti::test {
namespace {

using testing::IsSubstring;
using Regressions = LayoutTest;

TestLayout by_default(bool processes) { return {"auto", processes, true, {.log = "info"}}; }

// What this process logs while the ranks run `body`. For ranks that are threads, rank 0 reads it.
std::string logged_during(Communicator& comm, bool reads, const std::function<void()>& body) {
  if (reads) testing::internal::CaptureStderr();
  comm.barrier();
  body();
  comm.barrier();
  return reads ? testing::internal::GetCapturedStderr() : "";
}

void expect_route(const TestLayout& layout, int ranks, const std::string& words,
                  const std::function<void(int)>& prelude = {}) {
  run_ranks(
      layout, ranks,
      [&](Communicator& comm) {
        const auto arena = Arena::make(layout, comm, kMiB);
        const bool reads = comm.rank() == 0;
        const std::string log =
            logged_during(comm, reads, [&] { check(comm, *arena, {.count = 1001}); });
        if (reads) {
          EXPECT_PRED_FORMAT2(IsSubstring, words, log);
        }
        check_random_scenarios(comm, *arena, ranks, 30, 100 * kKiB, false);
        check_back_to_back(comm, *arena, 200);
      },
      prelude);
}

TEST_P(Regressions, EveryKindOfMemoryWorksWithEveryOther) {
  run_ranks(GetParam(), 4, [&](Communicator& comm) {
    const auto arena = Arena::make(
        GetParam(), comm, 4 * kMiB,
        std::array{Memory::ordinary, Memory::pool, Memory::mapped, Memory::managed}[comm.rank()]);
    for (int registered = 0; registered < 2; ++registered) {
      const RegisteredMemory registration =
          registered == 1 ? comm.register_memory({arena->data, arena->size}) : RegisteredMemory();
      for (const size_t count : {11, 300'007})
        check(comm, *arena, {.count = count, .exact_values = true, .seed = count});
    }
  });
}

TEST(GpuResources, FreeMemoryStaysLevelOverManyCommunicators) {
  SKIP_WITHOUT_GPU();
  run_ranks(layout("peer"), 2, [](Communicator& comm) {
    const auto held_after = [&](int cycles) {
      for (int i = 0; i < cycles; ++i) {
        Communicator child = comm.split(0);
        child.prepare({0});
        child.barrier();
      }
      comm.barrier();
      // One thread counts, since counting takes a descriptor.
      const std::pair held(cuda::memory_info(0).free >> 22,
                           comm.rank() == 0 ? count_entries("/proc/self/fd") : 0);
      comm.barrier();
      return held;
    };
    const auto before = held_after(3);
    EXPECT_EQ(held_after(100), before);
  });
}

TEST_P(Regressions, FreeMemoryStaysLevelAndWithinTheLimit) {
  for (const size_t limit : {size_t{0}, 8 * kMiB}) {
    TestLayout layout = GetParam();
    layout.config.max_scratch_bytes = limit;
    run_ranks(layout, 2, [&](Communicator& comm) {
      const auto free_now = [&] {
        comm.barrier();
        const auto free =
            static_cast<int64_t>(cuda::memory_info(arena_device(layout, comm.rank())).free);
        comm.barrier();
        return free;
      };
      const auto churn = [&](Communicator& group, int rounds) {
        for (int round = 0; round < rounds; ++round) {
          const size_t count = 1000 + 170'003 * (round % 4UL);
          const Memory memory =
              std::array{Memory::ordinary, Memory::allocated, Memory::registered}[round % 3];
          const auto arena = Arena::make(layout, group, 8 * count + 1000, memory);
          check(group, *arena, {.type = DataType::i32, .count = count, .seed = count + round});
          if (round == 0)
            check(group, *arena, {.form = Form::alltoall, .count = 100, .uneven = true});
        }
      };
      // The first communicator pays for the context, the streams and the kernels' code.
      constexpr int64_t kDriversOwn = 4 * kMiB;
      churn(comm, 3);
      const int64_t before = free_now();
      {
        std::vector<Communicator> unused;
        while (unused.size() < 20) unused.push_back(comm.split(0));
        EXPECT_EQ(free_now(), before);
        churn(unused[0], 1);
        const int64_t free_when_warm = free_now();
        if (comm.rank() == 0) fmt::print("{} MiB for two ranks\n", (before - free_when_warm) >> 20);
        EXPECT_LE(before - free_when_warm, 2 * (limit > 0 ? limit + kDriversOwn / 2 : 64 * kMiB));
        churn(unused[0], 12);
        EXPECT_EQ(free_now(), free_when_warm);
        for (int i = 1; i < 4; ++i) churn(unused[i], 1);
      }
      EXPECT_LE(before - free_now(), kDriversOwn);
    });
  }
}

TEST_P(Regressions, ANewTypeOrKernelWhileACallIsPending) {
  for (const bool blocking : {false, true}) {
    SCOPED_TRACE(blocking);
    // Threads on one GPU must then leave the peer route.
    TestLayout layout = GetParam();
    if (blocking && !layout.processes) layout.config.route = "auto";
    // Virtual GPUs share one context, in which a launch that blocks holds up all others.
    if (blocking && !layout.processes && virtual_machine() != nullptr) continue;
    run_ranks(
        layout, 2,
        [&](Communicator& comm) {
          const auto arena = Arena::make(layout, comm, 4 * kMiB);
          check(comm, *arena, {.count = 5, .exact_values = true});
          const cuda::Stream other(cuda::current_device());
          comm.barrier();
          // Rank 0 launches the kernel behind its pending call, and rank 1 only then makes its own.
          if (comm.rank() == 1) std::this_thread::sleep_for(100ms);
          comm.allreduce(arena->buffer<float>(0, 1000), arena->on_stream());
          comm.allreduce({arena->data, kMiB, DataType::f8e5m2}, arena->on_stream({.op = Op::max}));
          // CUDA stops a whole process to load a kernel of the program's, the awaited thread too.
          if (!layout.processes) comm.barrier();
          if (comm.rank() == 0)
            launch_never_used(reinterpret_cast<int*>(arena->data + 2 * kMiB), other.get());
          other.synchronize();
          arena->download(4);
          check(comm, *arena, {.type = DataType::i16, .op = Op::bit_xor, .count = 500'000});
        },
        [&](int) { set_variable("CUDA_LAUNCH_BLOCKING", blocking ? "1" : "0"); });
  }
}

TEST_P(Regressions, TwoCommunicatorsInOppositeOrdersOnOneStreamSayWhy) {
  run_ranks(GetParam(), 2, [&](Communicator& world) {
    std::array comms{world.split(0), world.split(0)};
    std::array arenas{Arena::make(GetParam(), world, 8 * kMiB),
                      Arena::make(GetParam(), world, 8 * kMiB)};
    for (const int i : {0, 1}) check(comms[i], *arenas[i], {.count = 5, .exact_values = true});
    const auto call = [&](int i, Arena& ordered_on, milliseconds timeout) {
      return comms[i].allreduce(arenas[i]->buffer<int>(0, 2'000'000),
                                ordered_on.on_stream({.timeout = timeout}));
    };
    world.barrier();
    const Work first = call(world.rank(), *arenas[0], world.rank() == 0 ? 300ms : 0ms);
    call(1 - world.rank(), *arenas[0], 0ms);
    if (world.rank() == 0)
      expect_error(ErrorCode::timeout, {"rank 1", "another communicator's call", "same order"},
                   [&] { first.wait(); });
    arenas[0]->download(4);
  });
}

TEST_P(Regressions, CallsLeaveTheThreadsDeviceAloneAndKeepTheirOrderAcrossStreams) {
  run_ranks(GetParam(), 2, [&](Communicator& comm) {
    const auto arena = Arena::make(GetParam(), comm, kMiB);
    const cuda::Stream other(cuda::current_device());
    const Buffer values = arena->buffer<int>(0, 100'000);
    std::fill_n(arena->image_as<int>(), 100'000, comm.rank() + 1);
    arena->upload(400'000);
    arena->download(4);
    std::jthread([&] {
      comm.allreduce(values);
      {
        const cuda::DeviceScope scope(other.device());
        arena->upload(0, true);
      }
      for (int i = 0; i < 4; ++i)
        comm.allreduce(values, {.stream = i % 2 == 0 ? arena->stream() : other});
      comm.allreduce(values, {.async = true}).wait();
      CUcontext context = nullptr;
      TUTTI_CHECK(cuda::driver().cuCtxGetCurrent(&context));
      EXPECT_EQ(context, nullptr);
    }).join();
    arena->download(400'000);
    EXPECT_EQ(std::count(arena->image_as<int>(), arena->image_as<int>() + 100'000, 3 << 5),
              100'000);
  });
}

TEST_P(Regressions, ACallDoesNotWaitForTheGpuOrForOtherRanks) {
  run_ranks(GetParam(), 2, [&](Communicator& comm) {
    const auto arena = Arena::make(GetParam(), comm, 32 * kMiB);
    check(comm, *arena, {.count = 5, .exact_values = true});
    std::array go{0};
    if (comm.rank() == 1) comm.recv(go, 0);
    const Work work = comm.allreduce({arena->data, arena->size}, arena->on_stream());
    if (comm.rank() == 0) {
      EXPECT_FALSE(work.test());
      comm.send(go, 1);
    }
    work.wait();
    std::vector<float> host(4);
    expect_error(ErrorCode::invalid_argument, {"out is on the host", "GPU"},
                 [&] { comm.allreduce(arena->buffer<float>(0, 4), host); });
    expect_error(ErrorCode::invalid_argument, {"cannot allocate", "are free"},
                 [&] { comm.allocate(size_t{1} << 42, Location::device(cuda::current_device())); });
    check(comm, *arena, {.count = 5, .exact_values = true});
  });
}

TEST_P(Regressions, AnExchangeTooLongForOneKernelIsRefused) {
  run_ranks(GetParam(), 2, [&](Communicator& comm) {
    const auto arena = Arena::make(GetParam(), comm, kMiB);
    const int peer = 1 - comm.rank();
    const auto trade_many = [&] {
      std::vector<Receive> receives;
      while (receives.size() < 513)
        receives.push_back({arena->buffer<int>(1 + receives.size(), 1), peer});
      comm.exchange(std::vector<Send>(513, {arena->buffer<int>(0, 1), peer}), receives,
                    arena->on_stream());
      arena->download(4);
    };
    if (GetParam().hosts == TestLayout::Hosts::one && GetParam().config.transport.empty())
      expect_error(ErrorCode::invalid_argument, {"1026 messages", "1024"}, trade_many);
    else
      trade_many();
    check_messages(comm, *arena, 1, 1000);
  });
}

TEST_P(Regressions, SuspendingFreesTheScratchAndGraphsOutliveIt) {
  run_ranks(GetParam(), 3, [&](Communicator& comm) {
    const auto arena = Arena::make(GetParam(), comm, kMiB);
    check(comm, *arena, {.count = 1001, .exact_values = true});
    constexpr int kCount = 150'001;
    const auto call = [&] { comm.allreduce(arena->buffer<int>(0, kCount), arena->on_stream()); };
    const Graph graph(arena->stream().get(), call);
    for (int round = 0; round < 2; ++round) {
      comm.barrier();
      const size_t free = cuda::memory_info(cuda::current_device()).free;
      detail::suspend(comm);
      if (GetParam().config.route == "peer" || GetParam().config.route == "shared-gpu") {
        EXPECT_GT(cuda::memory_info(cuda::current_device()).free, free);
      }
      expect_error(ErrorCode::invalid_argument, {"suspended"}, call);
      detail::resume(comm);
      int* image = arena->image_as<int>();
      std::iota(image, image + kCount, round + comm.rank());
      arena->upload(4 * kCount);
      graph.launch(arena->stream());
      arena->download(4 * kCount);
      for (int i = 0; i < kCount; ++i) ASSERT_EQ(image[i], 3 * (i + round) + 3);
      check(comm, *arena, {.count = 1001, .exact_values = true});
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Gpu, Regressions, testing::ValuesIn(device_layouts()),
                         testing::PrintToStringParamName());

class GpuLayouts : public testing::Test {
  void SetUp() override { SKIP_WITHOUT_GPU(); }
};

TEST_F(GpuLayouts, ThreadsTakePeerAndSixteenOfThemStaged) {
  if (holds_in_child([] { return cuda::device_count() > 1; }))
    GTEST_SKIP() << "it needs all ranks on one GPU";
  expect_route(by_default(false), 3, "take the peer route");
  expect_route(by_default(false), 16, "the staged route: the kernels take at most 8 ranks");
}

// CUDA moves streams between its hardware queues, so two may meet in one however many there are.
TEST_F(GpuLayouts, ThreadsMayShareAHardwareQueue) {
  const TestLayout threads = layout("peer");
  run_ranks(
      threads, 8,
      [&](Communicator& comm) { check_back_to_back(comm, *Arena::make(threads, comm, kMiB), 100); },
      [](int) { set_variable("CUDA_DEVICE_MAX_CONNECTIONS", "4"); });
}

// Each process sees one GPU, as device 0. Whether that is the same one, only the UUID tells.
TEST_F(GpuLayouts, GpusAreToldApartByUuid) {
  const bool several = holds_in_child([] { return cuda::device_count() > 1; });
  expect_route(by_default(true), 2, several ? "the peer route" : "the shared-gpu route",
               [&](int process) {
                 set_variable("CUDA_VISIBLE_DEVICES", std::to_string(several ? process : 0));
               });
}

TEST_F(GpuLayouts, LostPeerWritesAreCaughtAtSetUp) {
  SKIP_WITHOUT_PEER_ACCESS();
  expect_route(
      by_default(false), 2,
      "falling back to the pinned route; the peer route cannot be used: rank 0: in the self-test",
      [](int) { test_hooks.lose_peer_writes = true; });
  const TestLayout layout = by_default(true);
  run_ranks(
      layout, 2,
      [&](Communicator& comm) {
        const auto arena = Arena::make(layout, comm, kMiB);
        EXPECT_PRED_FORMAT2(
            IsSubstring, "messages go through the host",
            logged_during(comm, true, [&] { check_messages(comm, *arena, 4, 1000); }));
      },
      [](int) { test_hooks.lose_peer_writes = true; });
}

// The test for compute-sanitizer, under which only separate processes run kernels side by side.
TEST_F(GpuLayouts, EveryKernelRunsWithinACapOnBlocks) {
  SKIP_WITHOUT_PEER_ACCESS();
  for (const auto& [name, kernels] : std::map<std::string, std::set<std::string>>{
           {"peer_processes",
            {"ll_sum", "ll", "simple", "simple_batch", "zero_copy", "dynamic", "sendrecv",
             "local_reduce", "pack"}},
           {"shared_gpu", {"shared_gpu", "local_reduce", "pack"}}}) {
    const Dispatches dispatches;
    TestLayout capped = dispatches.tracing(layout(name));
    capped.config.max_blocks = 2;
    capped.config.timeout = 100s;
    run_ranks(
        capped, 3,
        [&](Communicator& comm) {
          for (const Memory memory : {Memory::ordinary, Memory::allocated}) {
            const auto arena = Arena::make(capped, comm, kMiB, memory);
            check_random_scenarios(comm, *arena, static_cast<uint64_t>(memory), 40, 20 * kKiB,
                                   false);
            for (const size_t count : {7, 20'003}) check(comm, *arena, {.count = count});
            check_replicas(comm, *arena, 2, 1003);
            for (const int buffers : {7, 20}) check_batch(comm, *arena, buffers, 500);
            check_messages(comm, *arena, 6, 20'000);
          }
        },
        shrink_chunks);
    EXPECT_EQ(dispatches.kernels(0), kernels);
    EXPECT_EQ(dispatches.max_blocks(0), 2);
  }
}

// With few blocks, each claims tiles and prefetches many times over.
TEST_F(GpuLayouts, FewBlocksCoverALongCall) {
  for (const auto& [name, ranks] : {std::pair{"peer", 2}, {"peer", 3}, {"shared_gpu", 3}}) {
    TestLayout capped = layout(name);
    capped.config.max_blocks = 3;
    run_ranks(capped, ranks, [&](Communicator& comm) {
      for (const Memory memory : {Memory::ordinary, Memory::allocated}) {
        const auto arena = Arena::make(capped, comm, 24 * kMiB, memory);
        constexpr size_t kCount = 2'200'003;
        check(comm, *arena, {.count = kCount, .in_place = true, .seed = 1});
        check(comm, *arena, {.type = DataType::bf16, .count = 2 * kCount + 1, .seed = 2});
        check(comm, *arena, {.form = Form::broadcast, .count = kCount, .root = 1, .seed = 3});
        check(comm, *arena, {.op = Op::max, .count = kCount, .misaligned = true, .seed = 4});
        for (const DataType type : {DataType::f32, DataType::bf16})
          check(comm, *arena, {.type = type, .count = kCount / 4, .misaligned = true, .seed = 5});
        check_batch(comm, *arena, 130, 300'001);
      }
    });
  }
}

// Sums of these types have kernels of their own. One needs aligned buffers, so ranks mix it with
// the general one, and the other takes several passes if the blocks are few.
TEST_F(GpuLayouts, FloatSumsAreRightAtEverySizeAndAlignment) {
  for (const auto& [ranks, blocks] : {std::pair{2, 0}, {3, 3}, {4, 0}, {7, 0}}) {
    const Dispatches dispatches;
    TestLayout threads = dispatches.tracing(layout("peer"));
    threads.config.max_blocks = blocks;
    run_ranks(threads, ranks, [&](Communicator& comm) {
      const auto arena = Arena::make(threads, comm, 12 * kMiB);
      uint64_t seed = 0;
      for (const DataType type : {DataType::f32, DataType::f16, DataType::bf16}) {
        for (const size_t bytes : {90'004, 270'016, 524'288, 700'016, 2'500'000}) {
          for (const int way : {0, 1, 2}) {
            check(comm, *arena,
                  {.type = type,
                   .count = bytes / size_of(type),
                   .in_place = ++seed % 2 == 0,
                   .misaligned = way == 1,
                   .scaled = way == 2,
                   .seed = seed});
          }
        }
      }
      for (const Form form : kForms)
        check(comm, *arena, {.form = form, .count = 150'004, .root = 1, .seed = ++seed});
    });
    if (ranks == 2 || !has_peer_access() ||
        (virtual_machine() != nullptr && !virtual_machine()->has_nvlink))
      continue;
    EXPECT_GT(std::ranges::count(dispatches.of(0), "peer two-shot ll_sum"), 0);
  }
}

TEST_F(GpuLayouts, ABlockedStreamWaitsOnlyWhereProcessesShareTheGpu) {
  for (const char* name : {"shared_gpu", "peer"}) {
    run_ranks(layout(name), 2, [&](Communicator& comm) {
      const cuda::Stream calls(0);
      const cuda::Stream reads(0);
      cuda::DeviceBuffer<int> values(100'003, 0);
      cuda::PinnedBuffer<int> image(values.size());
      std::iota(image.data(), image.data() + image.size(), comm.rank());
      cuda::copy_to_device(values.data(), image.data(), values.size(), calls);
      calls.synchronize();
      comm.prepare({0});
      Communicator host = comm.split(0);

      if (comm.rank() == 1) host.barrier();
      const Work work = comm.allreduce(values, {.stream = calls});
      expect_error(ErrorCode::invalid_argument, {"needs a stream"}, [&] { work.give_way({}); });
      work.block_stream(reads);
      if (comm.rank() == 0) {
        const Countdown limit(50ms);
        work.block_thread();  // It returns, though rank 1 has yet to call.
        EXPECT_TRUE(limit.is_over() || !layout(name).processes);
        std::this_thread::sleep_for(100ms);
        EXPECT_EQ(cudaStreamQuery(reads.get()),
                  layout(name).processes ? cudaErrorNotReady : cudaSuccess);
        host.barrier();
      }
      if (!layout(name).processes) work.wait();
      cuda::copy_to_host(image.data(), values.data(), values.size(), reads);
      reads.synchronize();
      for (int i = 0; i < std::ssize(image); ++i) ASSERT_EQ(image[i], 2 * i + 1);
      host.barrier();
    });
  }
}

TEST_F(GpuLayouts, CountsBeyondTwoToThe32) {
  if (is_emulated()) GTEST_SKIP() << "the emulator is too slow for it";
  for (const char* name : {"peer", "shared_gpu"}) {
    run_ranks(layout(name), 2, [](Communicator& comm) {
      constexpr size_t kCount = (size_t{1} << 32) + 4099;
      const cuda::DeviceScope scope(0);
      const RegisteredMemory registered = comm.allocate(kCount + 1, Location::device(0));
      cuda::DeviceBuffer<uint8_t> ordinary(kCount + 1);
      for (uint8_t* data : {ordinary.data(), static_cast<uint8_t*>(registered.data())}) {
        TUTTI_CHECK(cudaMemset(data, comm.rank() + 1, kCount + 1));
        TUTTI_CHECK(cudaMemset(data + kCount - 5000, 10 * (comm.rank() + 1), 5000));
        cuda::synchronize(0);
        comm.barrier();
        comm.allreduce({data, kCount});
        comm.barrier();
        for (const auto& [at, expected] : {std::pair{size_t{0}, 3},
                                           {kCount - 5001, 3},
                                           {kCount - 5000, 30},
                                           {kCount - 1, 30},
                                           {kCount, comm.rank() + 1}}) {
          uint8_t got = 0;
          cuda::copy_to_host(&got, data + at, 1);
          EXPECT_EQ(got, expected) << at;
        }
      }
    });
  }
}

// The host and the GPU convert narrow floats with different instructions.
TEST_F(GpuLayouts, NarrowFloatsGiveTheHostsBitsAtEveryValue) {
  run_ranks(layout("peer"), 2, [](Communicator& comm) {
    const auto arena = Arena::make(layout("peer"), comm, kMiB);
    for (const DataType type :
         {DataType::f8e4m3, DataType::f8e5m2, DataType::f16, DataType::bf16}) {
      for (const Op op : ops_for(type)) {
        const size_t unit = size_of(type);
        for (uint32_t i = 0; i < 65536; ++i) {
          const uint32_t bits = comm.rank() == 0 ? i : unit == 1 ? i >> 8 : i + 0x403 * (i % 5);
          std::memcpy(arena->image + i * unit, &bits, unit);
        }
        std::vector host(arena->image, arena->image + 65536 * unit);
        arena->upload(host.size());
        comm.allreduce({arena->data, 65536, type}, arena->on_stream({.op = op}));
        comm.allreduce({host.data(), 65536, type}, {.op = op});
        arena->download(host.size());
        for (size_t at = 0; at < host.size(); at += unit) {
          std::array<uint64_t, 2> bits{};
          std::memcpy(bits.data(), &host[at], unit);
          std::memcpy(&bits[1], arena->image + at, unit);
          ASSERT_TRUE(bits[0] == bits[1] ||
                      (std::isnan(decode(type, bits[0])) && std::isnan(decode(type, bits[1]))))
              << name(type) << ' ' << name(op) << ' ' << at / unit;
        }
      }
    }
  });
}

}  // namespace
}  // namespace tutti::test
