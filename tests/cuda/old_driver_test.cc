// A process whose NVIDIA driver is too old for this build. It needs no GPU.

#include <tutti/cuda.h>

#include "tests/support/ranks.h"

namespace tutti::test {
namespace {

TEST(OldDriver, DeviceCallsNameBothVersionsAndHostCallsWork) {
  if (is_emulated()) GTEST_SKIP() << "the emulator is this program's driver";
  run_ranks(
      layout("memory_processes"), 3,
      [](Communicator& comm) {
        const std::vector<std::string> words{
            "driver is for CUDA 11.4", fmt::format("built with CUDA {}.", CUDART_VERSION / 1000)};
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        const Buffer on_gpu(reinterpret_cast<float*>(4096), 8);
        expect_error(ErrorCode::unsupported, words, [] { cuda::device_count(); });
        expect_error(ErrorCode::unsupported, words, [] { const cuda::DeviceScope scope(0); });
        expect_error(ErrorCode::unsupported, words, [&] { comm.prepare({0}); });
        expect_error(ErrorCode::unsupported, words, [&] { comm.allreduce(on_gpu); });
        expect_working(std::move(comm));
      },
      [](int) { load_stand_in("old_driver/libcuda.so.1"); });
}

}  // namespace
}  // namespace tutti::test
