#include "transport/ucx/ucx_mutex.h"

#include <atomic>
#include <set>

#include "core/clock.h"
#include "core/fork.h"
#include "core/threads.h"

namespace tutti {
namespace {

// Longer than a close takes to flush.
constexpr auto kTimeToLeaveUcx = 3s;

struct UcxMutexes {
  // Never destroyed: it is used after all static objects.
  static UcxMutexes& get() {
    static UcxMutexes& instance = *new UcxMutexes;
    return instance;
  }

  ForkGuard fork_guard;
  std::mutex mutex;
  std::set<std::mutex*> all;
};

std::atomic<pid_t> exiting_thread{0};  // Publishes nothing.

bool is_shut_out() {
  const pid_t exiting = exiting_thread.load(std::memory_order_relaxed);
  return exiting != 0 && exiting != thread_id();
}

// This runs after the program's atexit handlers and static destructors, which may make calls. UCX
// was loaded after tutti, so its destructors come later.
[[gnu::destructor(101)]] void shut_threads_out_of_ucx() {
  UcxMutexes& mutexes = UcxMutexes::get();
  if (mutexes.fork_guard.is_inherited()) return;
  exiting_thread = thread_id();
  const std::lock_guard lock(mutexes.mutex);
  const Deadline deadline = Clock::now() + kTimeToLeaveUcx;
  for (std::mutex* mutex : mutexes.all) {
    while (!std::unique_lock(*mutex, std::try_to_lock) && Clock::now() < deadline)
      std::this_thread::sleep_for(100us);
  }
}

}  // namespace

UcxMutex::UcxMutex() {
  const std::lock_guard lock(UcxMutexes::get().mutex);
  UcxMutexes::get().all.insert(&mutex_);
}

UcxMutex::~UcxMutex() {
  const std::lock_guard lock(UcxMutexes::get().mutex);
  UcxMutexes::get().all.erase(&mutex_);
}

void UcxMutex::lock() {
  mutex_.lock();
  if (!is_shut_out()) return;
  mutex_.unlock();
  while (true) pause();
}

bool UcxMutex::try_lock() {
  if (!mutex_.try_lock()) return false;
  if (!is_shut_out()) return true;
  mutex_.unlock();
  return false;
}

}  // namespace tutti
