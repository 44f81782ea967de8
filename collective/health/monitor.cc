#include "collective/health/monitor.h"

#include <sys/eventfd.h>

#include <algorithm>

#include "core/wire.h"

namespace tutti {
namespace {
constexpr auto kTick = 50ms;
constexpr auto kKeepEarlyNotices = 1min;
}  // namespace

Monitor::Monitor(Switchboard& switchboard, std::vector<std::string> labels,
                 const std::vector<bool>& on_this_host, milliseconds timeout)
    : labels_(std::move(labels)),
      alarm_(checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an event descriptor")),
      gossip_(switchboard, on_this_host, timeout),
      thread_([this] { run(); }) {}

Monitor::~Monitor() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake();
  thread_.join();
}

void Monitor::wake() const { eventfd_write(alarm_.get(), 1); }

void Monitor::Entry::lose(int job_rank) {
  const auto found = std::find(job_ranks.begin(), job_ranks.end(), job_rank);
  if (found != job_ranks.end()) watch.lose(static_cast<int>(found - job_ranks.begin()));
}

void Monitor::watch(const std::shared_ptr<Health>& health, int rank,
                    const std::vector<int>& job_ranks, Log log) {
  std::vector<std::string> labels;
  labels.reserve(job_ranks.size());
  for (const int job_rank : job_ranks) labels.push_back(labels_[job_rank]);
  Watch watch(health, rank, labels, log,
              [this](const Notice& notice) { gossip_.spread(encode(notice)); });
  health->set_alarm([this] { wake(); });

  const std::lock_guard lock(mutex_);
  Entry& entry =
      groups_.emplace(health->group(), Entry{health, job_ranks, std::move(watch)}).first->second;
  for (const auto& [expiry, notice] : early_) {
    if (notice.group == health->group()) entry.watch.hear(notice);
  }
  for (const int job_rank : lost_) entry.lose(job_rank);
}

void Monitor::unwatch(Health& health) {
  health.set_alarm({});
  const std::lock_guard lock(mutex_);
  groups_.extract(health.group()).mapped().watch.close();
}

void Monitor::hear(const Notice& notice) {
  if (notice.kind == Notice::Kind::lost) return lose(notice.rank);
  const auto group = groups_.find(notice.group);
  if (group != groups_.end())
    group->second.watch.hear(notice);
  else
    early_.emplace_back(Clock::now() + kKeepEarlyNotices, notice);
}

void Monitor::lose(int job_rank) {
  if (!lost_.insert(job_rank).second) return;
  for (auto& [id, entry] : groups_) entry.lose(job_rank);
}

void Monitor::run() {
  const Gossip::Listener listener{
      [this](std::string_view message) -> std::function<void()> {
        return [this, notice = decode<Notice>(message)] { hear(notice); };
      },
      [this](int neighbour) {
        if (!lost_.contains(neighbour))
          gossip_.spread(encode(Notice{.kind = Notice::Kind::lost, .rank = neighbour}));
        lose(neighbour);
      }};
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    try {
      gossip_.pump(listener);
      for (auto& [id, entry] : groups_) entry.watch.tick();
    } catch (...) {
      for (auto& [id, entry] : groups_) entry.health->fail(current_error());
    }
    while (!early_.empty() && early_.front().first < Clock::now()) early_.pop_front();

    std::vector<pollfd> interests = gossip_.interests();
    interests.push_back({alarm_.get(), POLLIN, 0});
    lock.unlock();
    poll_for(interests, kTick);
    eventfd_t count = 0;
    eventfd_read(alarm_.get(), &count);
    lock.lock();
  }
}

}  // namespace tutti
