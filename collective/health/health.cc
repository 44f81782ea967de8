#include "collective/health/health.h"

#include <cmath>
#include <thread>

namespace tutti {

milliseconds response_timeout_for(int job_size) {
  return 200ms + milliseconds(static_cast<int>(40 * std::sqrt(job_size)));
}

// The program may exit on the error. Unless the others hear the cause first, they blame this rank.
void Health::throw_error() const {
  for (RunningClock clock;
       unannounced_ && clock.look() < 2 * response_timeout_for(members_->job_size());)
    std::this_thread::sleep_for(100us);
  ++throw_count_;
  throw Error(*error_);
}

void Health::check_thoroughly() {
  std::optional<Error> pending_error;
  {
    const std::lock_guard lock(mutex_);
    for (auto attached = waits_.begin(); attached != waits_.end() && !pending_error; ++attached)
      pending_error = attached->wait->pending_error();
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
  const bool is_recoverable =
      error.code() == ErrorCode::invalid_argument || error.code() == ErrorCode::unsupported;
  return fail_with(members_->with_job_ranks(
      is_recoverable ? Error(ErrorCode::system, message_of(error), error.ranks()) : error));
}

bool Health::fail(const Failure& failure) {
  return !failed() && fail_with(members_->localise(failure));
}

bool Health::fail_with(const Error& error) {
  const std::lock_guard lock(mutex_);
  if (failed()) return false;
  error_ = error;
  unannounced_ = static_cast<bool>(monitor_wakeup_);
  failed_.store(true, std::memory_order_release);
  for (const AttachedWait& attached : waits_) attached.wait->warn_peers();
  for (const AttachedWait& attached : waits_) attached.wait->unblock();
  if (monitor_wakeup_) monitor_wakeup_();
  return true;
}

void Health::raise(const Error& error) {
  fail(error);
  throw_error();
}

void Health::attach(WatchedWait* wait) {
  const std::lock_guard lock(mutex_);
  waits_.push_back({wait, {}});
  if (!failed()) return;
  wait->warn_peers();
  wait->unblock();
}

void Health::detach(WatchedWait* wait) {
  const std::lock_guard lock(mutex_);
  std::erase_if(waits_, [&](const AttachedWait& attached) { return attached.wait == wait; });
}

void Health::find_stalls(Deadline now, std::vector<Stall>& stalls) {
  const std::lock_guard lock(mutex_);
  const Clock::duration period = now - std::exchange(last_sample_, now).value_or(now);
  stalls.clear();
  for (auto& [wait, stall_times] : waits_) {
    if (failed()) {
      wait->unblock();
      continue;
    }
    const size_t first = stalls.size();
    wait->add_stalls(stalls);
    StallTimesByKey earlier = std::exchange(stall_times, {});
    for (Stall& stall : std::span(stalls).subspan(first)) {
      // A break begins a new wait, so that only answers from after it are used to judge it.
      const std::pair key(stall.sequence,
                          stall.connection_error.empty() ? stall.progress : ~stall.progress);
      stall_times.insert(earlier.extract(key));
      StallTimes& times = stall_times.try_emplace(key, StallTimes{now, now, 0}).first->second;
      if (std::exchange(times.polls, stall.polls) != stall.polls || stall.polls == 0)
        times.last_seen = now;
      stall.since = times.since;
      stall.last_seen = times.last_seen;
      if (!wait->records_wait_time() && stall.blocks) recorder_.count_wait(stall.peer, period);
      if (stall.timeout == 0ms)
        stall.timeout =
            timeout_or_default(recorder_.find_call(stall.sequence).value_or(Call{}).timeout);
    }
  }
}

void Health::set_monitor_wakeup(std::function<void()> wakeup) {
  const std::lock_guard lock(mutex_);
  monitor_wakeup_ = std::move(wakeup);
  unannounced_ = false;
}

void Health::wake_monitor() {
  const std::lock_guard lock(mutex_);
  if (monitor_wakeup_) monitor_wakeup_();
}

}  // namespace tutti
