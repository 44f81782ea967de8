// tutti-info --check, on virtual GPUs.

#include "tools/check/check.h"

#include <regex>

#include "tests/cuda/machines.h"

namespace tutti::test {
namespace {

using GpuCheck = MachineTest;

// What the check prints on three GPUs of `machine`.
std::string run_check(const std::string& machine, bool is_right,
                      const std::function<void()>& fault = {}) {
  testing::internal::CaptureStdout();
  in_child([&] {
    use_virtual_machine(machine);
    set_variable("CUDA_VISIBLE_DEVICES", "0,1,4");
    if (fault) fault();
    if (check_gpus(64 * kKiB) != is_right) _exit(1);
  });
  return testing::internal::GetCapturedStdout();
}

void expect_lines(const std::string& output, const std::vector<std::string>& patterns) {
  for (const std::string& pattern : patterns)
    EXPECT_TRUE(std::regex_search(output, std::regex(pattern))) << pattern << " in\n" << output;
}

TEST_F(GpuCheck, ShowsEveryRouteAndPairAndAVerdict) {
  expect_lines(run_check("pcie", true),
               {"shared-gpu .* us .* GB/s", "default .* GB/s", "nccl +not available.*libnccl",
                "GPUs 0 and 1 .* GB/s  one PCIe switch", "GPUs 1 and 2 .* GB/s  PCIe through a CPU",
                "Verdict: every result is right"});
  expect_lines(run_check("workstation", true),
               {"peer +not available.*no peer access", "GPUs 0 and 2 .* GB/s  no peer access"});
}

TEST_F(GpuCheck, FailsWhereKernelsCannotRun) {
  expect_lines(run_check("nvlink", false, hide_kernel_code),
               {"default +FAILED: .*no code for GPU", "GPUs 1 and 2 +FAILED", "Verdict: FAILED"});
}

}  // namespace
}  // namespace tutti::test
