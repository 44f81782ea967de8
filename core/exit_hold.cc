#include "core/exit_hold.h"

#include <pthread.h>
#include <unistd.h>

#include <cstdlib>
#include <thread>

#include "core/clock.h"
#include "core/threads.h"

namespace tutti {
namespace {

constexpr auto kTimeToFinish = 1s;
// An exit handler may wait for a call in a way that tutti cannot see, such as for its callback.
constexpr auto kMaxHold = 10s;

std::atomic<int> working{0};  // Threads in a Scope. A decrement publishes their accesses.
std::atomic<int> pending{0};  // Publishes nothing.
std::atomic<Deadline> held_until{};
thread_local const ExitHold* current = nullptr;
thread_local bool is_exiting = false;

void await_zero(const std::atomic<int>& count, Clock::duration timeout) {
  const int self = current != nullptr ? 1 : 0;  // A reduce function may call exit().
  for (const Deadline end = Clock::now() + timeout; count > self && Clock::now() < end;)
    std::this_thread::sleep_for(1ms);
}

}  // namespace

void ExitHold::install() {
  // An atexit handler runs before the destructors of only those statics that were constructed
  // before it was registered. The main thread's thread-local objects are destroyed before all
  // statics, so a thread-local hook covers the later statics too.
  struct MainThreadHook {
    ~MainThreadHook() {
      if (thread_id() == getpid()) hold_all();
    }
  };
  thread_local const MainThreadHook hook;
  [[maybe_unused]] static const bool installed =
      pthread_atfork(nullptr, nullptr, [] { working = pending = 0; }) == 0 &&
      std::atexit(hold_all) == 0;
}

void ExitHold::hold_all() {
  is_exiting = true;
  await_zero(pending, kTimeToFinish);
  held_until = Deadline::max();
  ++holds_;
  await_zero(working, kMaxHold);
  held_until = Clock::now() + kMaxHold;
}

void ExitHold::lift_during_exit() const {
  if (!is_exiting || lifted_.exchange(holds_) == holds_) return;
  (void)std::atexit(hold_all);  // It runs as soon as the present handler returns.
}

bool ExitHold::is_held() const { return holds_ != lifted_ && Clock::now() < held_until.load(); }

ExitHold::Pending::Pending() {
  install();
  pending.fetch_add(1, std::memory_order_relaxed);
}

ExitHold::Pending::~Pending() { pending.fetch_sub(1, std::memory_order_relaxed); }

ExitHold::Scope::Scope(const ExitHold& hold) {
  current = &hold;
  ++working;
  safe_point();
}

ExitHold::Scope::~Scope() {
  current = nullptr;
  --working;
}

void ExitHold::safe_point() {
  while (current != nullptr && current->is_held()) {
    --working;
    while (current->is_held()) std::this_thread::sleep_for(1ms);
    ++working;
  }
}

}  // namespace tutti
