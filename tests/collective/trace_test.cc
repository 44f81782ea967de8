// The trace on file systems whose locks are missing, or hold only within a host.

#include "collective/trace.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <fstream>

#include "tests/support/ranks.h"

namespace tutti::test {
namespace {

class TraceLocks : public testing::Test {
 protected:
  // Runs `body` in a child, and expects it to log that many warnings, each with `words`.
  static void expect_warnings(int count, const std::string& words,
                              const std::function<void()>& body) {
    in_child([&] {
      testing::internal::CaptureStderr();
      body();
      const std::string log = testing::internal::GetCapturedStderr();
      ASSERT_EQ(std::count(log.begin(), log.end(), '\n'), count) << log;
      if (count == 0) return;
      EXPECT_PRED_FORMAT2(testing::IsSubstring, words, log);
      EXPECT_PRED_FORMAT2(testing::IsSubstring, "TUTTI_TRACE to a file on each host's own", log);
    });
  }

  std::string contents() const {
    std::ifstream file(path_);
    return {std::istreambuf_iterator<char>(file), {}};
  }

  // Returns once the event is in the file.
  void write(Trace& trace, const std::string& name) const {
    trace.mark(name.c_str(), 1, R"("n":1)");
    while (contents().find(name) == std::string::npos) std::this_thread::sleep_for(5ms);
  }

  TemporaryDirectory directory_;
  std::string path_ = directory_.path() / "trace.json";
};

TEST_F(TraceLocks, RanksThatTakeTurnsGetNoWarning) {
  expect_warnings(0, "", [&] {
    std::array traces{Trace(path_, 0, "a", {}), Trace(path_, 1, "b", {}), Trace(path_, 2, "c", {})};
    for (int i = 0; i < 7; ++i) write(traces[i % 3], fmt::format("event-{}", i));
  });
}

// As Lustre answers under its mount option noflock.
TEST_F(TraceLocks, AFileSystemWithoutThemIsNamed) {
  expect_warnings(1, "cannot lock it", [&] {
    std::array<sock_filter, 4> rules{
        {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
         BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_flock, 0, 1),
         BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
         BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
    const sock_fprog no_flock{rules.size(), rules.data()};
    ASSERT_TRUE(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
                prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &no_flock) == 0);
    const Trace trace(path_, 0, "a", {});
  });
}

TEST_F(TraceLocks, EventsLostToAnotherHostAreReportedOnce) {
  expect_warnings(1, "lost events", [&] {
    Trace trace(path_, 0, "a", {});
    write(trace, "first");
    for (int i = 0; i < 2; ++i) {
      // The other host found the end of the file just before this one's append.
      const size_t end = contents().rfind("}\n") + 2;
      write(trace, fmt::format("lost-{}", i));
      std::fstream(path_).seekp(static_cast<std::streamoff>(end)) << R"(,{"ph":"i","pid":2)";
      write(trace, fmt::format("kept-{}", i));
    }
  });
}

}  // namespace
}  // namespace tutti::test
