// The bytes that each kernel puts on the links between GPUs, as docs/algorithms.md states them. The
// emulator counts the loads and stores of data. Flags are left out.

#include <dlfcn.h>

#include <tutti/cuda.h>

#include "core/test_hooks.h"
#include "tests/cuda/machines.h"
#include "tests/emulator/blocks.h"
#include "tests/support/dispatches.h"

namespace tutti::test {
namespace {

struct LinkTraffic {
  std::array<std::atomic<size_t>, 16> sent;
  std::array<std::atomic<size_t>, 16> received;
  std::atomic<size_t> read;
} link_traffic;

void count_access(cudaStream_t stream, const void* address, size_t bytes, bool is_store) {
  const int device = device_of_virtual_stream(stream);
  const int owner = owner_of_virtual_memory(address);
  if (owner < 0 || owner == device) return;
  link_traffic.sent[is_store ? device : owner] += bytes;
  link_traffic.received[is_store ? owner : device] += bytes;
  if (!is_store) link_traffic.read += bytes;
}

// Makes `call`. Returns, on rank 0, the most bytes on any link in one direction, over `bytes`.
double measure_busiest_link(Communicator& comm, size_t bytes, const std::function<void()>& call) {
  auto& observer =
      *static_cast<emulator::Observer*>(dlsym(RTLD_DEFAULT, "tutti_emulator_observer"));
  comm.barrier();
  if (comm.rank() == 0) observer = count_access;
  comm.barrier();
  call();
  comm.barrier();
  if (comm.rank() == 0) observer = nullptr;
  comm.barrier();  // Or the start of another rank's next call would be counted too.
  if (comm.rank() != 0) return 0;
  size_t most = 0;
  for (auto* counts : {&link_traffic.sent, &link_traffic.received}) {
    for (std::atomic<size_t>& count : *counts) most = std::max(most, count.exchange(0));
  }
  return static_cast<double>(most) / static_cast<double>(bytes);
}

class LinkBytes : public MachineTest {
  void SetUp() override {
    if (!is_emulated()) GTEST_SKIP() << "only the emulator counts a kernel's bytes";
    MachineTest::SetUp();
  }
};

TEST_F(LinkBytes, OfEachKernelAreAsStatedAndNoneIsReadOverPcie) {
  constexpr double kOthers = 3;
  constexpr double kRanks = 4;
  constexpr size_t kLarge = 48 * kKiB;
  struct Case {
    Form form;
    size_t bytes;  // Of the vector, or of a part.
    double multiple;
  };
  const std::vector<Case> cases{{Form::allreduce, 64, 2 * kOthers},  // LL, in one shot.
                                {Form::allreduce, kLarge, 2 * kOthers / kRanks},
                                {Form::broadcast, kLarge, 1},
                                {Form::reduce, kLarge, 1},
                                {Form::allgather, kLarge, kOthers},
                                {Form::reduce_scatter, kLarge, kOthers},
                                {Form::alltoall, kLarge, kOthers},
                                {Form::gather, kLarge, kOthers},
                                {Form::scatter, kLarge, kOthers}};
  const auto check_cases = [&](Communicator& comm, Memory memory) {
    const auto arena = Arena::make(gpu_threads(), comm, kMiB, memory);
    comm.prepare({comm.rank()});
    for (const Case& one : cases) {
      const double multiple = measure_busiest_link(comm, one.bytes, [&] {
        check(comm, *arena, {.form = one.form, .count = one.bytes / 4, .root = 2});
      });
      if (comm.rank() != 0) continue;
      SCOPED_TRACE(
          fmt::format("form {}, memory {}", static_cast<int>(one.form), static_cast<int>(memory)));
      EXPECT_NEAR(multiple, one.multiple, 0.01);
      const size_t read = link_traffic.read.exchange(0);
      EXPECT_TRUE(read == 0 || (virtual_machine()->has_nvlink && memory == Memory::allocated));
    }
  };
  TestLayout layout = gpu_threads();
  layout.config.route = "peer";
  for (const char* machine : {"nvlink", "pcie"}) {
    run_on(
        machine, layout, 4,
        [&](Communicator& comm) {
          for (const Memory memory : {Memory::ordinary, Memory::allocated})
            check_cases(comm, memory);
        },
        shrink_chunks);
  }
}

constexpr size_t kPartCount = 8 * kKiB;

TEST_F(LinkBytes, OfTheOtherKernelsAreAsStated) {
  constexpr size_t kBytes = 4 * kPartCount;
  const Dispatches dispatches;
  run_on(
      "nvlink", dispatches.tracing(gpu_threads()), 4,
      [&](Communicator& comm) {
        const auto arena = Arena::make(gpu_threads(), comm, kMiB);
        const auto part = [&](size_t index, size_t count = kPartCount) {
          return arena->buffer<float>(index * kPartCount, count);
        };
        const auto expect = [&](double multiple, size_t bytes, const std::function<Work()>& call) {
          const double found = measure_busiest_link(comm, bytes, [&] { call().wait(); });
          if (comm.rank() != 0) return;
          EXPECT_NEAR(found, multiple, 0.01) << "for " << bytes << " bytes";
        };
        const Options options = arena->on_stream();
        comm.prepare({comm.rank()});
        std::fill_n(arena->image_as<int64_t>(), 4, kPartCount / 4);
        arena->upload(32);
        expect(0.75, kBytes, [&] {
          return comm.alltoallv_dynamic(part(1), part(2), arena->buffer<int64_t>(0, 4),
                                        arena->buffer<int64_t>(4, 4), options);
        });
        expect(6, 64, [&] { return comm.allreduce(arena->buffer<int>(0, 16), options); });
        expect(3, 16 * kKiB,
               [&] { return comm.allreduce(arena->buffer<int>(0, 4 * kKiB), options); });
        expect(1.5, 2 * kBytes, [&] { return comm.allreduce_batch({part(0), part(2)}, options); });
        expect(3, 512, [&] {
          return comm.allreduce_rms_norm(part(0, 128), part(1, 128), part(2, 128), part(3, 128), 1,
                                         options);
        });
        expect(1.5, kBytes, [&] {
          return comm.allreduce_rms_norm(part(0), part(1), part(2, 2 * kKiB), part(3), 1, options);
        });
        const auto pass_on = [&] {
          return comm.exchange({{part(0), (comm.rank() + 1) % 4}},
                               {{part(1), (comm.rank() + 3) % 4}}, options);
        };
        pass_on().wait();
        expect(1, kBytes, pass_on);
        EXPECT_EQ(link_traffic.read, 0);
      },
      [](int) {
        test_hooks.thresholds.ll_bytes = kKiB;
        test_hooks.thresholds.simple_one_shot_bytes = 8 * kKiB;
      });
  EXPECT_EQ(dispatches.kernels(0),
            (std::set<std::string>{"dynamic", "ll", "norm_in_one_step", "sendrecv", "simple_batch",
                                   "simple_norm"}));
}

TEST_F(LinkBytes, OfANormByLlAreAsStated) {
  TestLayout layout = gpu_threads();
  layout.config.max_blocks = 2;  // The emulated GPU is so small that the default is one.
  run_on("nvlink", layout, 4, [&](Communicator& comm) {
    constexpr size_t kLength = 2 * kKiB;
    const auto arena = Arena::make(layout, comm, kMiB);
    const auto row = [&](size_t index) { return arena->buffer<float>(index * kLength, kLength); };
    comm.prepare({comm.rank()});
    const double multiple = measure_busiest_link(comm, 4 * kLength, [&] {
      comm.allreduce_rms_norm(row(0), row(1), row(2), row(3), 1, arena->on_stream()).wait();
    });
    EXPECT_EQ(multiple, comm.rank() == 0 ? 6 : 0);
  });
}

TEST_F(LinkBytes, OfReplicasAreSpreadOverAllTheirGpus) {
  run_on(
      "nvlink", gpu_threads(), 1,
      [](Communicator& comm) {
        constexpr size_t kBytes = 64 * kKiB;
        std::vector<cuda::DeviceBuffer<std::byte>> buffers;
        std::vector<Replica> replicas;
        replicas.reserve(8);
        for (int device = 0; device < 8; ++device)
          replicas.push_back({{buffers.emplace_back(kBytes, device).data(), kBytes, DataType::u8}});
        EXPECT_EQ(measure_busiest_link(comm, kBytes, [&] { comm.allreduce_multi(replicas); }),
                  1.75);
        EXPECT_EQ(measure_busiest_link(comm, kBytes, [&] { comm.broadcast_multi(replicas, 0, 3); }),
                  1);
      },
      shrink_chunks);
}

}  // namespace
}  // namespace tutti::test
