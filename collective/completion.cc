#include "collective/completion.h"

#include "collective/reentry.h"
#include "core/error.h"
#include "core/log.h"

namespace tutti {
namespace {

// Calls back if the work is over.
bool settle(const Work& work, const Notifier::Callback& callback) {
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
  if (!timeline_) return;
  timeline_->health_->enter();
  if (Reentry::is_inside(*timeline_->health_) && !timeline_->reached(ticket_))
    refuse("a reduce function cannot wait for the communicator that it reduces for");
  timeline_->await(ticket_);
  timeline_->health_->check_thoroughly();
}

bool Work::test() const {
  if (!timeline_) return true;
  timeline_->health_->enter();
  if (!timeline_->reached(ticket_)) return false;
  timeline_->health_->check_thoroughly();
  return true;
}

void Work::give_way(StreamView stream) const {
  if (!stream.is_set()) refuse("give_way needs a stream");
  if (!timeline_) return;
  timeline_->health_->enter();
  timeline_->give_way(ticket_, stream);
}

int Work::source() const {
  wait();
  return timeline_ ? timeline_->source() : any_source;
}

void Work::then(std::function<void(const Error*)> callback) const {
  if (!callback) refuse("the callback is empty");
  if (!settle(*this, callback)) timeline_->notifier_->add(*this, std::move(callback));
}

void Timeline::await(uint64_t ticket) {
  Backoff backoff(health_->crowded());
  while (!reached(ticket)) {
    const microseconds time = backoff.next();
    if (time == 0us) continue;
    ExitHold::safe_point();
    nap(ticket, time);
  }
}

void Notifier::add(Work work, Callback callback) {
  ExitHold::install();
  const std::lock_guard lock(mutex_);
  // A callback may destroy the communicator, so the thread keeps this object alive.
  thread_.wake([self = shared_from_this()] { self->run(); });
  added_.emplace_back(std::move(work), std::move(callback));
}

void Notifier::drain() {
  std::unique_lock lock(mutex_);
  thread_.stop(lock);
}

void Notifier::run() {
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
