#include "transport/ucx/background_progress.h"

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "core/clock.h"
#include "core/fork.h"
#include "core/threads.h"

namespace tutti {
namespace {

// The interval is 1 ms after traffic, and grows to this. A peer that closes waits about as long.
constexpr auto kMaxUcxProgressInterval = 20ms;

class UcxProgressThread {
 public:
  // Never destroyed: a communicator may outlive static objects.
  static UcxProgressThread& get() {
    static UcxProgressThread& instance = *new UcxProgressThread;
    return instance;
  }

  void add(BackgroundProgress::Client& client) {
    const std::scoped_lock lock(thread_mutex_, mutex_);
    if (!thread_.joinable() && !is_exiting_) thread_ = start_thread("tutti-ucx", [this] { run(); });
    clients_.push_back(&client);
  }

  void remove(BackgroundProgress::Client& client) {
    const std::lock_guard thread_lock(thread_mutex_);
    std::unique_lock lock(mutex_);
    std::erase(clients_, &client);
    if (clients_.empty()) join(lock);
  }

 private:
  UcxProgressThread() {
    (void)std::atexit([] { get().stop_at_exit(); });
  }

  // UCX's own destructors come next, and the thread must not be inside it then.
  void stop_at_exit() {
    if (fork_guard_.is_inherited()) return;
    const std::lock_guard thread_lock(thread_mutex_);
    std::unique_lock lock(mutex_);
    is_exiting_ = true;
    join(lock);
    for (BackgroundProgress::Client* client : clients_) client->flush_at_exit();
  }

  void join(std::unique_lock<std::mutex>& lock) {
    lock.unlock();
    stop_signal_.notify_one();
    if (thread_.joinable()) thread_.join();
  }

  void run() {
    std::unique_lock lock(mutex_);
    const auto should_stop = [&] { return clients_.empty() || is_exiting_; };
    for (milliseconds interval = 1ms; !stop_signal_.wait_for(lock, interval, should_stop);) {
      interval = std::min(interval + 1ms, kMaxUcxProgressInterval);
      for (BackgroundProgress::Client* client : clients_) {
        if (client->progress_if_idle()) interval = 1ms;
      }
    }
  }

  ForkGuard fork_guard_;
  std::mutex thread_mutex_;  // Guards `thread_`, and is held while it is joined.
  std::thread thread_;
  std::mutex mutex_;  // Guards the rest. They change only under both locks.
  std::vector<BackgroundProgress::Client*> clients_;
  bool is_exiting_ = false;
  std::condition_variable stop_signal_;
};

}  // namespace

BackgroundProgress::BackgroundProgress(Client& client) : client_(client) {
  UcxProgressThread::get().add(client);
}

BackgroundProgress::~BackgroundProgress() { UcxProgressThread::get().remove(client_); }

}  // namespace tutti
