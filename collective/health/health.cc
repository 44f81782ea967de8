#include "collective/health/health.h"

#include <bit>
#include <thread>

namespace tutti {

void Health::number(Call& call) {
  call.sequence = latest_.load(std::memory_order_relaxed) + 1;
  call.stamp = stamp_ = call.stamp_after(stamp_);
  call.timeout = timeout_or_default(call.timeout);
  const auto words = std::bit_cast<Words>(call);
  auto& record = records_[call.sequence % kRemembered];
  for (size_t i = 0; i < words.size(); ++i) record[i].store(words[i], std::memory_order_release);
  latest_.store(call.sequence, std::memory_order_release);
}

std::optional<Call> Health::recall(uint64_t sequence) const {
  if (sequence == 0 || sequence > latest()) return std::nullopt;
  Words words{};
  const auto& record = records_[sequence % kRemembered];
  for (size_t i = 0; i < words.size(); ++i) words[i] = record[i].load(std::memory_order_acquire);
  // The writer may have come round to this record meanwhile.
  if (latest() + 1 >= sequence + kRemembered) return std::nullopt;
  return std::bit_cast<Call>(words);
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

void Health::fail(const Error& error) {
  const std::lock_guard lock(mutex_);
  if (failed()) return;
  error_ = error;
  failed_.store(true, std::memory_order_release);
  for (const Watched& watched : probes_) watched.probe->release();
  if (alarm_) alarm_();
}

void Health::raise(const Error& error) {
  fail(error);
  throw Error(*error_);
}

void Health::attach(Probe* probe) {
  const std::lock_guard lock(mutex_);
  probes_.push_back({probe, {}, {}});
}

void Health::detach(Probe* probe) {
  const std::lock_guard lock(mutex_);
  std::erase_if(probes_, [&](const Watched& watched) { return watched.probe == probe; });
}

std::vector<Stall> Health::stalls() {
  const std::lock_guard lock(mutex_);
  const Deadline now = Clock::now();
  std::vector<Stall> found;
  for (auto& [probe, last, since] : probes_) {
    if (failed()) probe->release();
    std::optional<Stall> stall = failed() ? std::nullopt : probe->stall();
    if (stall && !(last && last->sequence == stall->sequence && last->progress == stall->progress))
      since = now;
    last = stall;
    if (!stall) continue;
    stall->age = std::chrono::duration_cast<milliseconds>(now - since);
    if (stall->timeout == 0ms)
      stall->timeout = timeout_or_default(recall(stall->sequence).value_or(Call{}).timeout);
    found.push_back(*stall);
  }
  return found;
}

void Health::set_alarm(std::function<void()> alarm) {
  const std::lock_guard lock(mutex_);
  alarm_ = std::move(alarm);
}

void Health::raise_alarm() {
  const std::lock_guard lock(mutex_);
  if (alarm_) alarm_();
}

}  // namespace tutti
