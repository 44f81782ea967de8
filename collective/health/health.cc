#include "collective/health/health.h"

#include <cmath>
#include <thread>

namespace tutti {

milliseconds patience_for(int job_size) {
  return 200ms + milliseconds(static_cast<int>(40 * std::sqrt(job_size)));
}

// The program may exit on the error. Unless the others hear the cause first, they blame this rank.
void Health::throw_error() const {
  for (RunningClock clock; unannounced_ && clock.look() < 2 * patience_for(members_->job_size());)
    std::this_thread::sleep_for(100us);
  ++throws_;
  throw Error(*error_);
}

void Health::check_thoroughly() {
  std::optional<Error> pending_error;
  {
    const std::lock_guard lock(mutex_);
    for (auto watched = probes_.begin(); watched != probes_.end() && !pending_error; ++watched)
      pending_error = watched->probe->pending_error();
  }
  // The monitor is about to hear the cause, and will say it better.
  for (RunningClock clock; pending_error && !failed() && clock.look() < grace();)
    std::this_thread::sleep_for(1ms);
  if (pending_error) fail(*pending_error);
  check();
}

bool Health::fail(const Error& error) {
  if (failed()) return false;
  // These two codes promise that the communicator still works.
  const bool is_refusal =
      error.code() == ErrorCode::invalid_argument || error.code() == ErrorCode::unsupported;
  return fail_with(members_->with_job_ranks(
      is_refusal ? Error(ErrorCode::system, message_of(error), error.ranks()) : error));
}

bool Health::fail(const Failure& failure) {
  return !failed() && fail_with(members_->localise(failure));
}

bool Health::fail_with(const Error& error) {
  const std::lock_guard lock(mutex_);
  if (failed()) return false;
  error_ = error;
  unannounced_ = static_cast<bool>(alarm_);
  failed_.store(true, std::memory_order_release);
  for (const Watched& watched : probes_) watched.probe->warn_peers();
  for (const Watched& watched : probes_) watched.probe->unblock();
  if (alarm_) alarm_();
  return true;
}

void Health::raise(const Error& error) {
  fail(error);
  throw_error();
}

void Health::attach(WatchedWait* probe) {
  const std::lock_guard lock(mutex_);
  probes_.push_back({probe, {}});
  if (!failed()) return;
  probe->warn_peers();
  probe->unblock();
}

void Health::detach(WatchedWait* probe) {
  const std::lock_guard lock(mutex_);
  std::erase_if(probes_, [&](const Watched& watched) { return watched.probe == probe; });
}

void Health::find_stalls(Deadline now, std::vector<Stall>& stalls) {
  const std::lock_guard lock(mutex_);
  const Clock::duration period = now - std::exchange(sampled_, now).value_or(now);
  stalls.clear();
  for (auto& [probe, sightings] : probes_) {
    if (failed()) {
      probe->unblock();
      continue;
    }
    const size_t first = stalls.size();
    probe->add_stalls(stalls);
    Sightings earlier = std::exchange(sightings, {});
    for (Stall& stall : std::span(stalls).subspan(first)) {
      // A break begins a new wait, so that only answers from after it are used to judge it.
      const std::pair key(stall.sequence, stall.broken.empty() ? stall.progress : ~stall.progress);
      sightings.insert(earlier.extract(key));
      Sighting& sighting = sightings.try_emplace(key, Sighting{now, now, 0}).first->second;
      if (std::exchange(sighting.looks, stall.looks) != stall.looks || stall.looks == 0)
        sighting.seen = now;
      stall.since = sighting.since;
      stall.seen = sighting.seen;
      if (!probe->times_itself() && stall.blocks) recorder_.count_wait(stall.peer, period);
      if (stall.timeout == 0ms)
        stall.timeout =
            timeout_or_default(recorder_.recall(stall.sequence).value_or(Call{}).timeout);
    }
  }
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
