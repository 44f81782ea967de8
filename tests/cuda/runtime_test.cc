// The helpers of <tutti/cuda.h>.

#include <list>
#include <numeric>
#include <thread>

#include <tutti/cuda.h>

#include "core/types.h"
#include "cuda/runtime/driver.h"
#include "tests/cuda/kernels.h"
#include "tests/support/ranks.h"
#include "transport/shm/segment.h"

namespace tutti::test {
namespace {

using namespace tutti::cuda;

CUcontext current_context() {
  CUcontext context = nullptr;
  TUTTI_CHECK(driver().cuCtxGetCurrent(&context));
  return context;
}

bool has_context(int device) {
  unsigned flags = 0;
  int active = 0;
  TUTTI_CHECK(driver().library.find<decltype(cuDevicePrimaryCtxGetState)>(
      "cuDevicePrimaryCtxGetState")(device, &flags, &active));
  return active != 0;
}

TEST(Runtime, WithoutGpusTheCountIsZeroAndErrorsSaySo) {
  in_child([] {
    set_variable("CUDA_VISIBLE_DEVICES", "");
    EXPECT_EQ(device_count(), 0);
    const int local = 0;
    EXPECT_FALSE(device_of(&local));
    expect_error(ErrorCode::invalid_argument, {"no device 0", "sees 0 GPUs"},
                 [] { DeviceBuffer<int>(1, 0); });
    expect_error(ErrorCode::invalid_argument, {"more than memory can hold"},
                 [] { DeviceBuffer<double>(SIZE_MAX / 4, 0); });
    expect_error(ErrorCode::invalid_argument, {"no device 0"},
                 [] { Communicator::from_environment().prepare({0}); });
  });
}

enum class Mood { fine, grim };

}  // namespace
}  // namespace tutti::test

template <>
struct tutti::cuda::StatusTraits<tutti::test::Mood> {
  static bool ok(test::Mood mood) { return mood == test::Mood::fine; }
  static std::string describe(test::Mood /*mood*/) { return "it is grim"; }
};

namespace tutti::test {
namespace {

TEST(Runtime, ChecksExtendToAnyStatusAndToExceptions) {
  int built = 0;
  TUTTI_CHECK_WITH(Mood::fine, std::to_string(++built));
  EXPECT_EQ(built, 0);
  expect_error(ErrorCode::cuda, {"Mood::grim failed at runtime_test.cc:", "it is grim (step {7})"},
               [] { TUTTI_CHECK_WITH(Mood::grim, "step {7}"); });
  EXPECT_EQ(TUTTI_CHECK_THROWING(std::stoi("12")), 12);
  expect_error(ErrorCode::cuda, {"std::stoi(\"x\") failed at"},
               [] { TUTTI_CHECK_THROWING(std::stoi("x")); });
}

class GpuRuntime : public testing::Test {
  void SetUp() override { SKIP_WITHOUT_GPU(); }
};

TEST_F(GpuRuntime, QueriesAndContainersMakeNoContextUntilAsked) {
  in_child([] {
    const int count = device_count();
    EXPECT_EQ(current_device(), 0);
    EXPECT_EQ(pci_bus_id(0).size(), 12);
    EXPECT_EQ(uuid(0).size(), 36);
    EXPECT_GE(shared_memory_limit(0), 48 * kKiB);
    expect_error(ErrorCode::invalid_argument, {fmt::format("no device {}", count)},
                 [&] { DeviceScope{count}; });
    expect_error(ErrorCode::invalid_argument, {"no device -1"}, [] { DeviceStreams()[-1]; });
    DeviceStreams streams;
    streams.synchronize();
    EXPECT_FALSE(has_context(count - 1));

    EXPECT_EQ(&streams[count - 1], &streams[count - 1]);
    EXPECT_TRUE(has_context(count - 1));
    EXPECT_EQ(current_context(), nullptr);
    {
      const DeviceScope scope(count - 1);
      CUcontext inside = current_context();
      { const DeviceScope nested(0); }
      EXPECT_EQ(current_context(), inside);
      EXPECT_EQ(current_device(), count - 1);
    }
    EXPECT_EQ(current_context(), nullptr);
    EXPECT_TRUE(enable_peer_access(0, 0));
    TUTTI_CHECK(cudaErrorPeerAccessAlreadyEnabled);
    TUTTI_CHECK(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
    expect_error(ErrorCode::cuda, {"CUDA_ERROR_INVALID_VALUE"},
                 [] { TUTTI_CHECK(driver().cuCtxGetCurrent(nullptr)); });
  });
}

TEST_F(GpuRuntime, BuffersOwnMoveCloneAndCopy) {
  in_child([] {
    std::list<int> values(100'000);
    std::iota(values.begin(), values.end(), 5);
    DeviceBuffer<int> first(values.size());
    EXPECT_EQ(copy_range_to_device(first.data(), values.begin(), values.end()),
              first.data() + first.size());
    EXPECT_EQ(device_of(first.data() + 7), 0);
    DeviceBuffer<int> clone = first.clone();
    DeviceBuffer<int> moved = std::move(first);
    EXPECT_TRUE(first.empty() && first.data() == nullptr);  // NOLINT(bugprone-use-after-move)

    const Stream producer(0);
    const Stream consumer(0);
    Event event(0);
    PinnedBuffer<int> pinned(values.size());
    EXPECT_FALSE(device_of(pinned.data()));
    TUTTI_CHECK(cudaLaunchHostFunc(
        producer.get(), [](void*) { std::this_thread::sleep_for(20ms); }, nullptr));
    launch_increment(moved.data(), moved.size(), producer.get());
    event.record(producer);
    const Event kept = std::move(event);
    wait(consumer, kept);
    copy_to_host(pinned.data(), moved.data(), moved.size(), consumer);
    consumer.synchronize();
    EXPECT_TRUE(kept.is_done());
    EXPECT_EQ(pinned.clone()[99'999], 100'005);
    std::list<int> back;
    copy_range_to_host(std::back_inserter(back), clone.data(), clone.data() + clone.size());
    EXPECT_TRUE(back == values);

    int* raw = clone.release();
    expect_error(ErrorCode::invalid_argument, {"is on GPU 0, not pinned"},
                 [&] { PinnedBuffer<int>::adopt(raw, 1); });
    expect_error(ErrorCode::invalid_argument, {"pinned host memory, not on GPU 0"},
                 [&] { DeviceBuffer<int>::adopt(pinned.data(), 1, 0); });
    expect_error(ErrorCode::invalid_argument, {"destination", "not on a GPU"},
                 [&] { copy_to_device(pinned.data(), raw, 1); });
    DeviceBuffer<int>::adopt(raw, values.size(), 0).reset();
    EXPECT_EQ(PinnedBuffer<int>::adopt(pinned.release(), 3).bytes(), 12);

    const size_t total = memory_info(0).total;
    expect_error(
        ErrorCode::invalid_argument,
        {fmt::format("{} bytes on GPU 0", 2 * total), fmt::format("of its {} are free", total)},
        [&] { DeviceBuffer<char>(2 * total); });
    synchronize(0);
  });
}

TEST_F(GpuRuntime, PinningGoesByBlocksAndUndoesAFailure) {
  in_child([] {
    const Mapping pages(8 * kMiB);
    const auto is_pinned = [&](size_t at) {
      cudaPointerAttributes attributes{};
      TUTTI_CHECK(cudaPointerGetAttributes(&attributes, pages.data() + at));
      return attributes.type == cudaMemoryTypeHost;
    };
    {
      const PinnedRange range(pages.data() + 100, 7 * kMiB, cudaHostRegisterPortable, kMiB + 1);
      EXPECT_TRUE(is_pinned(100) && is_pinned(7 * kMiB));
    }
    EXPECT_FALSE(is_pinned(100) || is_pinned(7 * kMiB));
    const PinnedRange already_pinned(pages.data() + 5 * kMiB, 4096);
    expect_error(ErrorCode::cuda, {"bytes 5242880 to"},
                 [&] { PinnedRange(pages.data(), pages.size(), 0, kMiB); });
    EXPECT_FALSE(is_pinned(0) || is_pinned(4 * kMiB));
    EXPECT_TRUE(is_pinned(5 * kMiB));
  });
}

TEST_F(GpuRuntime, LaunchesAreCheckedAndUnderDebugAwaited) {
  if (is_emulated()) GTEST_SKIP() << "on the emulator, a kernel's fault ends the process";
  in_child([] {
    set_variable("TUTTI_LOG", "debug");
    const DeviceBuffer<int> survivor(1);
    const Stream stream(0);
    expect_error(ErrorCode::cuda, {"a kernel launch failed at kernels.cu:"}, launch_with_bad_grid);
    expect_error(ErrorCode::cuda, {"illegal memory access", "while it ran"}, launch_faulting);
  });
}

}  // namespace
}  // namespace tutti::test
