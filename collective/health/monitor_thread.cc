#include "collective/health/monitor_thread.h"

#include <sys/eventfd.h>

#include "core/threads.h"

namespace tutti {
namespace {

// How often start-up checks its timeout, and how soon a step that threw is tried again.
constexpr auto kRecheckPeriod = 50ms;
// Without poll, nothing wakes the thread early, so it sleeps no longer than this.
constexpr auto kMaxSleepWithoutPoll = 5ms;

}  // namespace

MonitorThread::MonitorThread(ConnectionManager& connection_manager,
                             const std::shared_ptr<const JobLayout>& layout,
                             const Settings& settings, uint32_t job_id)
    : network_(connection_manager, layout, settings.silence),
      monitor_(connection_manager.rank(), layout, network_,
               {settings.log, connection_manager.rank()}),
      process_waits_(job_id),
      status_server_(monitor_.job(), job_id, {settings.log, connection_manager.rank()}),
      thread_(start_thread("tutti-monitor", [this] { run(); })) {
  try {
    await_neighbours(settings.timeout);
  } catch (...) {
    stop();
    throw;
  }
}

MonitorThread::~MonitorThread() { stop(); }

void MonitorThread::await_neighbours(milliseconds timeout) {
  std::unique_lock lock(mutex_);
  for (RunningClock clock; const std::optional<int> peer = monitor_.find_missing_neighbour();) {
    if (const auto& connect_error = network_.connect_error()) throw Error(*connect_error);
    if (clock.elapsed() > timeout) {
      throw Error(ErrorCode::timeout,
                  fmt::format("rank {} came to the rendezvous, but did not answer within {}", *peer,
                              describe(timeout)),
                  {*peer});
    }
    stepped_.wait_for(lock, kRecheckPeriod);
    WaitHook::run_unlocked(lock);
  }
}

void MonitorThread::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake();
  thread_.join();
}

void MonitorThread::wake() const { eventfd_write(wakeup_.get(), 1); }

void MonitorThread::watch(const std::shared_ptr<Health>& health, uint64_t parent, bool by_shrink) {
  health->set_monitor_wakeup([this] { wake(); });
  const std::lock_guard lock(mutex_);
  monitor_.watch(health, parent, by_shrink);
}

void MonitorThread::unwatch(Health& health) {
  const std::lock_guard lock(mutex_);
  monitor_.unwatch(health);
  health.set_monitor_wakeup({});
}

void MonitorThread::pass_on_last_error(const Health& health) {
  const std::lock_guard lock(mutex_);
  monitor_.pass_on_last_error(health);
}

void MonitorThread::withdraw(const Health& health, const Failure& reason) {
  const std::lock_guard lock(mutex_);
  monitor_.withdraw(health, reason);
}

RankSet MonitorThread::shrink(const Health& health, const std::shared_ptr<ShrinkChain>& chain) {
  std::unique_lock lock(mutex_);
  monitor_.begin_shrink(health, chain);
  wake();
  const auto& outcome = monitor_.shrink_outcome(health);
  while (
      !stepped_.wait_for(lock, kRecheckPeriod, [&] { return outcome || chain->caller->failed(); }))
    WaitHook::run_unlocked(lock);
  if (const auto* failure = outcome ? std::get_if<Failure>(&*outcome) : nullptr)
    chain->caller->fail(*failure);
  chain->caller->check();
  return std::get<RankSet>(outcome.value());
}

Clock::duration MonitorThread::step(std::vector<pollfd>& interests) try {
  const Clock::duration sleep_time = monitor_.step(Clock::now());
  if (stopping_) monitor_.leave();
  process_waits_.set_own(monitor_.find_long_wait());
  const bool has_new_survey = !stopping_ && status_server_.serve(monitor_);
  interests.assign(1, {wakeup_.get(), POLLIN, 0});
  network_.add_interests(interests);
  status_server_.add_interests(interests);
  return network_.has_new_dials() || has_new_survey ? 0ms : sleep_time;
} catch (...) {
  monitor_.fail_all(current_error());
  return kRecheckPeriod;
}

void MonitorThread::run() {
  monitor_.set_other_waits([this] { return process_waits_.of_other_jobs(); });
  std::vector<pollfd> interests;
  while (true) {
    std::unique_lock lock(mutex_);
    const Clock::duration sleep_time = step(interests);
    stepped_.notify_all();
    if (stopping_) return;
    lock.unlock();
    errno = 0;
    // poll fails with EINVAL when given more descriptors than the process's current limit allows.
    if (!poll_for(interests, std::chrono::ceil<std::chrono::microseconds>(sleep_time)) &&
        errno == EINVAL)
      std::this_thread::sleep_for(std::min<Clock::duration>(sleep_time, kMaxSleepWithoutPoll));
    eventfd_t count = 0;
    eventfd_read(wakeup_.get(), &count);
  }
}

}  // namespace tutti
