#include "collective/health/health.h"

#include <cmath>
#include <thread>

namespace tutti {
namespace {

// The response timeout: a base for scheduling delays on a loaded host, and a term that grows with
// the job, whose answers take more hops and are batched for longer.
constexpr auto kBaseResponseTimeout = 200ms;
constexpr double kResponseMsPerSqrtRank = 40;
// The grace period leaves the monitor time for several status rounds, with their retries.
constexpr auto kBaseGrace = 5s;
constexpr int kResponseTimeoutsInGrace = 20;
constexpr int kResponseTimeoutsToAnnounce = 2;

}  // namespace

milliseconds response_timeout_for(int job_size) {
  return kBaseResponseTimeout +
         milliseconds(static_cast<int>(kResponseMsPerSqrtRank * std::sqrt(job_size)));
}

milliseconds Health::grace() const {
  return kBaseGrace + kResponseTimeoutsInGrace * response_timeout_for(members_->job_size());
}

milliseconds Health::time_to_announce() const {
  return kResponseTimeoutsToAnnounce * response_timeout_for(members_->job_size());
}

// First waits for the monitor to announce the failure. The program may exit on the error, and peers
// that had not heard the cause would blame this rank.
void Health::throw_error() const {
  for (RunningClock clock; unannounced_ && clock.elapsed() < time_to_announce();)
    std::this_thread::sleep_for(100us);
  ++throw_count_;
  throw Error(*error_);
}

// The first answer that is an error.
std::optional<Error> Health::ask_waits(std::optional<Error> (WatchedWait::*question)()) {
  const std::lock_guard lock(mutex_);
  for (const AttachedWait& attached : waits_) {
    if (std::optional<Error> error = (attached.wait->*question)()) return error;
  }
  return std::nullopt;
}

void Health::settle() {
  if (const auto error = ask_waits(&WatchedWait::found_error)) fail(*error);
  const std::optional<Error> pending_error = ask_waits(&WatchedWait::pending_error);
  // Prefer the monitor's diagnosis, which should arrive soon and names the cause.
  for (RunningClock clock; pending_error && !failed() && clock.elapsed() < grace();)
    std::this_thread::sleep_for(1ms);
  if (pending_error) fail(*pending_error);
}

bool Health::fail(const Error& error) {
  if (failed()) return false;
  // These two codes promise that the communicator still works, so a failure must not carry them.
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
  // First, since a thread that sees the failure may release a stream itself.
  for (const AttachedWait& attached : waits_) attached.wait->warn_peers();
  failed_.store(true, std::memory_order_release);
  unblock_waits();
  if (monitor_wakeup_) monitor_wakeup_();
  return true;
}

// Under the lock.
void Health::unblock_waits() {
  if (!failed() || unblock_holds_ > 0) return;
  for (const AttachedWait& attached : waits_) attached.wait->unblock();
}

UnblockHold::UnblockHold(Health& health) : health_(health) {
  health.settle();
  std::unique_lock lock(health.mutex_);
  if (health.failed()) {
    lock.unlock();
    health.throw_error();
  }
  ++health.unblock_holds_;
}

UnblockHold::~UnblockHold() {
  const std::lock_guard lock(health_.mutex_);
  --health_.unblock_holds_;
  health_.unblock_waits();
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
  unblock_waits();
}

void Health::detach(WatchedWait* wait) {
  const std::lock_guard lock(mutex_);
  std::erase_if(waits_, [&](const AttachedWait& attached) { return attached.wait == wait; });
}

void Health::find_stalls(Deadline now, std::vector<Stall>& stalls) {
  if (const auto error = failed() ? std::nullopt : ask_waits(&WatchedWait::found_error))
    fail(*error);
  const std::lock_guard lock(mutex_);
  const Clock::duration period = now - std::exchange(last_sample_, now).value_or(now);
  stalls.clear();
  if (failed()) {
    unrecorded_wait_ = Clock::duration::zero();
    return unblock_waits();
  }
  Clock::duration unrecorded{};
  for (auto& [wait, stall_times] : waits_) {
    const size_t first = stalls.size();
    wait->add_stalls(stalls);
    StallTimesByKey earlier = std::exchange(stall_times, {});
    for (Stall& stall : std::span(stalls).subspan(first)) {
      // A broken connection starts a new stall, so that it is diagnosed only from a status round
      // that began after the break.
      const std::pair key(stall.sequence,
                          stall.connection_error.empty() ? stall.progress : ~stall.progress);
      stall_times.insert(earlier.extract(key));
      StallTimes& times = stall_times.try_emplace(key, StallTimes{now, now, 0}).first->second;
      if (std::exchange(times.polls, stall.polls) != stall.polls || stall.polls == 0)
        times.last_seen = now;
      stall.since = times.since;
      stall.last_seen = times.last_seen;
      if (wait->records_wait_time())
        unrecorded += stall.age();
      else if (stall.blocks)
        recorder_.count_wait(stall.peer, period);
      if (stall.timeout == 0ms)
        stall.timeout =
            timeout_or_default(recorder_.find_call(stall.sequence).value_or(Call{}).timeout);
    }
  }
  unrecorded_wait_ = unrecorded;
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
