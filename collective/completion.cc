#include "collective/completion.h"

#include "collective/reentry.h"
#include "core/error.h"
#include "core/log.h"

namespace tutti {
namespace {

// Calls back if the work is over.
bool settle(const Work& work, const CallbackThread::Callback& callback) {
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

}  // namespace

void Work::wait() const {
  if (!completion_) return;
  completion_->health_->enter();
  if (Reentry::is_inside(*completion_->health_) && !completion_->reached(completion_id_))
    throw_invalid("a reduce function cannot wait for the communicator that it reduces for");
  completion_->await(completion_id_);
  completion_->health_->check_thoroughly();
}

bool Work::test() const {
  if (!completion_) return true;
  completion_->health_->enter();
  if (!completion_->reached(completion_id_)) return false;
  completion_->health_->check_thoroughly();
  return true;
}

void Work::give_way(StreamView stream) const {
  if (!stream.is_set()) throw_invalid("give_way needs a stream");
  if (!completion_) return;
  completion_->health_->enter();
  completion_->give_way(completion_id_, stream);
}

int Work::source() const {
  wait();
  return completion_ ? completion_->source() : any_source;
}

void Work::then(std::function<void(const Error*)> callback) const {
  if (!callback) throw_invalid("the callback is empty");
  if (!settle(*this, callback)) completion_->callback_thread_->add(*this, std::move(callback));
}

void Completion::await(uint64_t completion_id) {
  Backoff backoff(health_->oversubscribed());
  while (!reached(completion_id)) {
    const microseconds time = backoff.next();
    if (time == 0us) continue;
    ExitHold::safe_point();
    sleep_on(completion_id, time);
  }
}

void CallbackThread::add(Work work, Callback callback) {
  ExitHold::install();
  const std::lock_guard lock(mutex_);
  // A callback may destroy the communicator, so the thread keeps this object alive.
  thread_.wake([self = shared_from_this()] { self->run(); });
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
      if (!thread_.wait_for_work(lock, [&] { return !pending.empty() || !added_.empty(); })) return;
      pending.splice(pending.end(), added_);
    }
    const auto is_settled = [&](const auto& entry) {
      return !health_->exit_hold().is_held() && settle(entry.first, entry.second);
    };
    if (pending.remove_if(is_settled) > 0) backoff.reset();
    std::this_thread::sleep_for(std::min(backoff.next(), 500us));
  }
}

}  // namespace tutti
