#include "collective/health/health.h"

#include <thread>

namespace tutti {

// The program may exit on the error. Unless the others hear the cause first, they blame this rank.
void Health::throw_error() const {
  for (const Deadline end = Clock::now() + 500ms; unannounced_ && Clock::now() < end;)
    std::this_thread::sleep_for(100us);
  throw Error(*error_);
}

void Health::check_thoroughly() {
  std::optional<Error> doubt;
  {
    const std::lock_guard lock(mutex_);
    for (auto watched = probes_.begin(); watched != probes_.end() && !doubt; ++watched)
      doubt = watched->probe->doubt();
  }
  // The monitor is about to hear the cause, and will say it better.
  for (const Deadline end = Clock::now() + 1s; doubt && !failed() && Clock::now() < end;)
    std::this_thread::sleep_for(1ms);
  if (doubt) fail(*doubt);
  check();
}

bool Health::fail(const Error& error) {
  const std::lock_guard lock(mutex_);
  if (failed()) return false;
  error_ = error;
  unannounced_ = static_cast<bool>(alarm_);
  failed_.store(true, std::memory_order_release);
  for (const Watched& watched : probes_) watched.probe->release();
  if (alarm_) alarm_();
  return true;
}

void Health::raise(const Error& error) {
  fail(error);
  throw_error();
}

void Health::attach(Probe* probe) {
  const std::lock_guard lock(mutex_);
  probes_.push_back({probe, {}, {}});
  if (failed()) probe->release();
}

void Health::detach(Probe* probe) {
  const std::lock_guard lock(mutex_);
  std::erase_if(probes_, [&](const Watched& watched) { return watched.probe == probe; });
}

std::vector<Stall> Health::stalls() {
  const std::lock_guard lock(mutex_);
  const Deadline now = Clock::now();
  const Clock::duration period = now - std::exchange(sampled_, now);
  std::vector<Stall> found;
  for (auto& [probe, last, since] : probes_) {
    if (failed()) probe->release();
    std::optional<Stall> stall = failed() ? std::nullopt : probe->stall();
    if (stall && !(last && last->sequence == stall->sequence && last->progress == stall->progress))
      since = now;
    last = stall;
    if (!stall) continue;
    if (!probe->times_itself()) recorder_.count_wait(stall->peer, period);
    stall->age = std::chrono::duration_cast<milliseconds>(now - since);
    if (stall->timeout == 0ms)
      stall->timeout =
          timeout_or_default(recorder_.recall(stall->sequence).value_or(Call{}).timeout);
    found.push_back(*stall);
  }
  return found;
}

void Health::set_alarm(std::function<void()> alarm) {
  const std::lock_guard lock(mutex_);
  alarm_ = std::move(alarm);
  unannounced_ = false;
}

void Health::raise_alarm() {
  const std::lock_guard lock(mutex_);
  if (alarm_) alarm_();
}

}  // namespace tutti
