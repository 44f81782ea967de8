#include <unistd.h>

#include <cstdlib>

#include <gtest/gtest.h>

namespace {

constexpr unsigned kWatchdogSeconds = 900;

// Ends a test that hangs in this process. Those with ranks have a shorter watchdog of their own.
class Watchdog final : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& /*test*/) override { alarm(kWatchdogSeconds); }
};

// A GoogleTest program that a test starts would inherit the shard, and run only part of its tests.
class ShardHider final : public testing::EmptyTestEventListener {
  void OnTestProgramStart(const testing::UnitTest& /*tests*/) override {
    unsetenv("GTEST_TOTAL_SHARDS");  // NOLINT(concurrency-mt-unsafe)
    unsetenv("GTEST_SHARD_INDEX");   // NOLINT(concurrency-mt-unsafe)
  }
};

}  // namespace

// Clang 14's runtime guesses the bounds of a loaded library's thread-local block from its address.
// LeakSanitizer crashes at a wrong guess, and finds these blocks without it.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() {
  return "intercept_tls_get_addr=0";
}

// UCX keeps a few blocks for good, which shows when a rank calls exit().
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] const char* __lsan_default_suppressions() {
  return "leak:libucs.so";
}

// At exit, UCX destroys a lock that its own thread has used, and does not end that thread first.
// Copies of an exception share its text, by a count in libstdc++ that the sanitizer cannot see.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_suppressions() {
  return "race_top:pthread_rwlock_destroy\nrace:std::runtime_error::~runtime_error";
}

int main(int argc, char** argv) {
  alarm(kWatchdogSeconds);
  testing::InitGoogleTest(&argc, argv);
  testing::UnitTest::GetInstance()->listeners().Append(new Watchdog);
  testing::UnitTest::GetInstance()->listeners().Append(new ShardHider);
  return RUN_ALL_TESTS();
}
