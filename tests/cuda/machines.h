#pragma once

#include "core/error.h"
#include "core/types.h"
#include "tests/support/checks.h"
#include "tests/virtual_gpus/virtual_gpus.h"

namespace tutti::test {

// A suite whose tests choose their own virtual machines.
class MachineTest : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_GPU();
    if (virtual_machine() != nullptr) GTEST_SKIP() << "it chooses its own machines";
  }
};

inline const std::array<std::string, 3> kMachines{"nvlink", "pcie", "workstation"};

// With default settings.
inline TestLayout gpu_threads() { return {"threads", false, true, {.timeout = 60s}}; }
inline TestLayout gpu_processes() { return as_processes(gpu_threads()); }

// As `run_ranks`. An Arena of rank r is on GPU r.
inline void run_on(const std::string& machine, const TestLayout& layout, int ranks,
                   const std::function<void(Communicator&)>& body,
                   const std::function<void(int)>& prelude = {}) {
  SCOPED_TRACE(machine);
  run_ranks(layout, ranks, body, [&](int process) {
    use_virtual_machine(machine);
    if (prelude) prelude(process);
  });
}

}  // namespace tutti::test
