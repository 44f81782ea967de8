#pragma once

// Runs ranks in child processes, under a watchdog. The test's own process never uses CUDA, so it
// can always fork. GoogleTest's assertions work in the children.

#include <filesystem>
#include <functional>
#include <set>
#include <string>
#include <thread>

#include <gtest/gtest.h>
#include <tutti/tutti.h>

#include "core/clock.h"

namespace tutti::test {

#ifdef TUTTI_SANITIZED
inline constexpr bool kSanitized = true;
#else
inline constexpr bool kSanitized = false;
#endif
// Fewer repeats or elements under a sanitizer.
constexpr int scaled_down(int amount) { return kSanitized ? amount / 20 : amount; }

// A child may end by SIGKILL only if it is one of `victims`.
void in_processes(int count, const std::function<void(int)>& body,
                  const std::set<int>& victims = {});
inline void in_child(const std::function<void()>& body) {
  in_processes(1, [&](int) { body(); });
}
void in_threads(int count, const std::function<void(int)>& body);

class TemporaryDirectory {
 public:
  TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory();

  const std::filesystem::path& path() const { return path_; }
  std::string url() const { return "file://" + path_.string(); }

 private:
  std::filesystem::path path_;
};

// A route, and how its ranks are started.
struct TestLayout {
  std::string name;
  bool processes = false;
  bool device = false;
  Config config{};
  int calls = 100'000;  // How many back-to-back calls it can afford. Other checks scale with it.
  bool in_rank_order = true;  // Whether it reduces in rank order without being asked.
  enum class Hosts : uint8_t {
    one,
    simulated,   // Three, with different numbers of ranks, which are not in order.
    namespaces,  // Two ranks on each.
  } hosts = Hosts::one;
  std::string ucx_back_end{};  // For `use_ucx_over`. Empty: tcp or cma, by the number of ranks.

  friend std::ostream& operator<<(std::ostream& out, const TestLayout& layout) {
    return out << layout.name;
  }
};

const std::vector<TestLayout>& host_layouts();
const std::vector<TestLayout>& device_layouts();
TestLayout layout(const std::string& name);
TestLayout ucx_layout(const std::string& back_end);
inline TestLayout as_processes(TestLayout layout) {
  layout.processes = true;
  return layout;
}

// `prelude` runs in each process before it connects.
void run_ranks(const TestLayout& layout, int ranks, const std::function<void(Communicator&)>& body,
               const std::function<void(int process)>& prelude = {},
               const std::set<int>& victims = {});

// Makes the routes' chunks so small that little buffers cross every boundary.
void shrink_chunks(int process = 0);

// "tcp", "cma" (shared memory, and reads of other processes) or "verbs" (an RDMA NIC).
void use_ucx_over(const std::string& back_end);

// Checks one allreduce.
void expect_working(Communicator comm);

// By SIGKILL, once the other ranks have had time to leave the call before.
void die();

// Stops this process's monitor threads for a while, as a loaded host would, so that the other ranks
// hear late of a failure here.
void hold_up_monitors(milliseconds time);

// Collective. Runs `fault` on one rank, in the middle of the calls that follow. It spares earlier
// calls however slow the ranks are, but this one may throw.
std::jthread inject_fault(Communicator& comm, int rank, const std::function<void()>& fault);

// On loopback. It stays reserved until the next call.
int free_port();

// How many entries a directory has, such as /proc/self/fd.
size_t count_entries(const char* directory);

size_t heap_bytes();

// These two widen a race between one thread's use of an object and another's destroying it.
void overwrite_freed_memory();
void give_way_to_other_threads();

int number_from_environment(const char* name, int otherwise);
void set_variable(const char* name, const std::string& value);

// The error that `call` throws. The test fails if that has another code, or lacks one of `words`.
Error expect_error(ErrorCode code, const std::vector<std::string>& words,
                   const std::function<void()>& call);

// What `run`, and the processes that it starts, write to standard error.
inline std::string logged_by(const std::function<void()>& run) {
  testing::internal::CaptureStderr();
  run();
  return testing::internal::GetCapturedStderr();
}

// Asks in a child, which may use CUDA.
bool holds_in_child(const std::function<bool()>& condition);
bool has_gpu();
// Whether that GPU is the emulator, which is slow and has no faults or time slices.
bool is_emulated();
// Loads a library of tests/cuda/stand_ins. It is then what any search for that name finds.
void load_stand_in(const std::string& file);
#define SKIP_WITHOUT_GPU() \
  if (!::tutti::test::has_gpu()) GTEST_SKIP() << "there is no GPU"

// Whether there are GPUs, each of which reaches all others.
bool has_peer_access();
// For a test of what only the `peer` route does.
#define SKIP_WITHOUT_PEER_ACCESS() \
  if (!::tutti::test::has_peer_access()) GTEST_SKIP() << "the GPUs have no peer access"

// Why the layout cannot be had here, or nothing.
std::string why_unavailable(const TestLayout& layout);
#define SKIP_WITHOUT(layout)                                                        \
  if (const std::string why = ::tutti::test::why_unavailable(layout); !why.empty()) \
  GTEST_SKIP() << why

// A suite that runs in every layout.
class LayoutTest : public testing::TestWithParam<TestLayout> {
 protected:
  void SetUp() override { SKIP_WITHOUT(GetParam()); }
};
#define IN_EVERY_LAYOUT(Suite)                                                             \
  INSTANTIATE_TEST_SUITE_P(Host, Suite, testing::ValuesIn(::tutti::test::host_layouts()),  \
                           testing::PrintToStringParamName());                             \
  INSTANTIATE_TEST_SUITE_P(Gpu, Suite, testing::ValuesIn(::tutti::test::device_layouts()), \
                           testing::PrintToStringParamName())

}  // namespace tutti::test
