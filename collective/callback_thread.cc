#include "collective/callback_thread.h"

#include "core/backoff.h"
#include "core/error.h"
#include "core/log.h"

namespace tutti {

bool CallbackThread::try_call(const Work& work, const Callback& callback) {
  std::optional<Error> error;
  try {
    if (!work.test()) return false;
  } catch (const Error& caught) {
    error = caught;
  }
  try {
    callback(error ? &*error : nullptr);
  } catch (...) {
    Log{}(LogLevel::warn, "a callback threw: {}", message_of(current_error()));
  }
  return true;
}

void CallbackThread::add(Work work, Callback callback) {
  ExitHold::install();
  const std::lock_guard lock(mutex_);
  // A callback may destroy the communicator, so the thread keeps this object alive.
  thread_.wake("tutti-callback", [self = shared_from_this()] { self->run(); });
  added_.emplace_back(std::move(work), std::move(callback));
}

void CallbackThread::drain() {
  std::unique_lock lock(mutex_);
  thread_.stop(lock);
}

void CallbackThread::run() {
  Entries pending;
  Backoff backoff(true);
  while (true) {
    {
      std::unique_lock lock(mutex_);
      if (pending.empty()) id_ = std::thread::id();  // Another thread may get this one's ID later.
      if (!thread_.wait_for_work(lock, [&] { return !pending.empty() || !added_.empty(); })) return;
      id_ = std::this_thread::get_id();
      pending.splice(pending.end(), added_);
    }
    const auto was_called = [&](const auto& entry) {
      return !health_->exit_hold().is_held() && try_call(entry.first, entry.second);
    };
    if (pending.remove_if(was_called) > 0) backoff.reset();
    std::this_thread::sleep_for(std::min(backoff.next(), 500us));
  }
}

}  // namespace tutti
