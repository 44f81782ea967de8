#pragma once

// On one GPU, NCCL before 2.30 takes ranks only as separate hosts. The emulator has a stand-in.

#include "cuda/nccl/local_nccl.h"
#include "tests/support/ranks.h"

namespace tutti::test {

inline const TestLayout kNccl{"nccl", true, true, {.route = "nccl"}, 200, false};

inline void load_nccl() {
  if (is_emulated()) load_stand_in("nccl/libnccl.so.2");
}

inline void as_separate_hosts(int process) {
  load_nccl();
  set_variable("NCCL_HOSTID", fmt::format("host{}", process));
  set_variable("NCCL_SOCKET_IFNAME", "lo");
  set_variable("NCCL_NET", "Socket");
}

inline bool has_nccl() {
  return holds_in_child([] {
    load_nccl();
    return cuda::can_load_nccl();
  });
}
#define SKIP_WITHOUT_NCCL() \
  if (!::tutti::test::has_nccl()) GTEST_SKIP() << "NCCL cannot be loaded"

// From 2.30 on, NCCL takes several ranks on one GPU, if NCCL_MULTI_RANK_GPU_ENABLE is set.
inline bool nccl_shares_a_gpu() {
  return holds_in_child([] {
    load_nccl();
    int version = 0;
    SharedLibrary("libnccl.so.2", "this test").find<int(int*)>("ncclGetVersion")(&version);
    return version >= 23000;
  });
}
#define SKIP_UNLESS_NCCL_SHARES_A_GPU() \
  if (!::tutti::test::nccl_shares_a_gpu()) GTEST_SKIP() << "ranks on one GPU need NCCL 2.30"

// A suite that runs in every device layout, and on `nccl`.
class RouteTest : public LayoutTest {
 protected:
  void SetUp() override {
    LayoutTest::SetUp();
    if (is_nccl() && !IsSkipped()) {
      SKIP_WITHOUT_NCCL();
    }
  }
  static bool is_nccl() { return GetParam().name == kNccl.name; }

  static void run(int ranks, const std::function<void(Communicator&)>& body, bool shrinks = false,
                  const TestLayout& layout = GetParam()) {
    run_ranks(layout, ranks, body, [&](int process) {
      if (is_nccl()) as_separate_hosts(process);
      if (shrinks) shrink_chunks();
    });
  }
};

inline std::vector<TestLayout> layouts_with_nccl() {
  std::vector<TestLayout> layouts = device_layouts();
  layouts.push_back(kNccl);
  return layouts;
}
#define ON_EVERY_ROUTE(Suite)                                                                 \
  INSTANTIATE_TEST_SUITE_P(Gpu, Suite, testing::ValuesIn(::tutti::test::layouts_with_nccl()), \
                           testing::PrintToStringParamName())

}  // namespace tutti::test
