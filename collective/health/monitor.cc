#include "collective/health/monitor.h"

#include <sys/eventfd.h>

#include <algorithm>

#include "core/threads.h"
#include "core/wire.h"

namespace tutti {
namespace {

constexpr auto kTick = 50ms;
constexpr auto kBusyTick = 2ms;
constexpr auto kKeepEarlyNotices = 1min;

std::vector<bool> equal_to(const std::vector<int>& hosts, int host) {
  std::vector<bool> same(hosts.size());
  std::transform(hosts.begin(), hosts.end(), same.begin(), [&](int one) { return one == host; });
  return same;
}

}  // namespace

Monitor::Monitor(Switchboard& switchboard, std::vector<std::string> labels, std::vector<int> hosts,
                 const Settings& settings)
    : rank_(switchboard.rank()),
      labels_(std::move(labels)),
      hosts_(std::move(hosts)),
      alarm_(Descriptor::event()),
      gossip_(switchboard, equal_to(hosts_, hosts_[rank_]), settings.silence, settings.timeout),
      fates_(hosts_.size()),
      thread_(start_thread([this] { run(); })) {}

Monitor::~Monitor() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake();
  thread_.join();
}

void Monitor::wake() const { eventfd_write(alarm_.get(), 1); }

void Monitor::watch(const std::shared_ptr<Health>& health, int rank,
                    const std::vector<int>& job_ranks, Log log) {
  std::vector<std::string> labels;
  labels.reserve(job_ranks.size());
  for (const int job_rank : job_ranks) labels.push_back(labels_[job_rank]);
  Watch watch(health, rank, labels, log, [this, job_ranks](Notice notice) {
    if (notice.kind != Notice::Kind::lost) return gossip_.spread(encode(notice));
    for (int& one : notice.ranks) one = job_ranks[one];
    std::erase_if(notice.ranks, [&](int one) { return fates_[one] != Fate::gone; });
    if (!notice.ranks.empty()) report_loss(notice.ranks, notice.fate, causes_[notice.ranks[0]]);
  });
  health->set_alarm([this] { wake(); });

  const std::lock_guard lock(mutex_);
  Entry& entry =
      groups_.emplace(health->group(), Entry{health, job_ranks, std::move(watch)}).first->second;
  for (const auto& [expiry, notice] : early_) {
    if (notice.group == health->group()) entry.watch.hear(notice);
  }
  for (const auto& [job_rank, cause] : causes_) inform(entry, job_rank);
}

void Monitor::unwatch(Health& health) {
  const std::lock_guard lock(mutex_);
  groups_.extract(health.group()).mapped().watch.close();
  health.set_alarm({});
}

Survivors Monitor::shrink(const Health& health, int rivals, const Health& waiter) {
  std::unique_lock lock(mutex_);
  Watch& watch = groups_.at(health.group()).watch;
  watch.begin_shrinking(rivals);
  wake();
  ticked_.wait(lock, [&] { return watch.shrunk() || waiter.failed(); });
  if (!watch.shrunk()) watch.stop_shrinking(waiter.error());
  if (const auto* error = std::get_if<Error>(&*watch.shrunk())) throw Error(*error);
  return std::get<Survivors>(*watch.shrunk());
}

void Monitor::hear(const Notice& notice) {
  if (notice.kind == Notice::Kind::lost) {
    // Of two hosts that cannot reach each other, the first to say so is believed.
    if (!notice.fits(static_cast<int>(fates_.size())) || fates_[notice.rank] == Fate::silent)
      return;
    for (const int job_rank : notice.ranks) lose(job_rank, notice.fate, notice.message);
  } else if (const auto group = groups_.find(notice.group); group != groups_.end()) {
    group->second.watch.hear(notice);
  } else {
    early_.emplace_back(Clock::now() + kKeepEarlyNotices, notice);
  }
}

void Monitor::report_loss(std::vector<int> job_ranks, Fate fate, const std::string& cause) {
  std::erase_if(job_ranks, [&](int job_rank) { return !lose(job_rank, fate, cause); });
  if (job_ranks.empty()) return;
  gossip_.spread(encode(Notice{.kind = Notice::Kind::lost,
                               .rank = rank_,
                               .fate = fate,
                               .message = cause,
                               .ranks = job_ranks}));
}

// Returns whether that was news.
bool Monitor::lose(int job_rank, Fate fate, const std::string& cause) {
  Fate& known = fates_[job_rank];
  const bool news =
      known == Fate::alive ? fate != Fate::alive : known == Fate::gone && fate == Fate::dead;
  if (!news || job_rank == rank_) return false;
  known = fate;
  causes_[job_rank] = cause;
  for (auto& [id, entry] : groups_) inform(entry, job_rank);
  return true;
}

void Monitor::inform(Entry& entry, int job_rank) const {
  const auto found = std::find(entry.job_ranks.begin(), entry.job_ranks.end(), job_rank);
  if (found != entry.job_ranks.end())
    entry.watch.lose(static_cast<int>(found - entry.job_ranks.begin()), fates_[job_rank],
                     causes_.at(job_rank));
}

void Monitor::listen() {
  gossip_.pump({[this](std::string_view message) -> std::function<void()> {
                  return [this, notice = decode<Notice>(message)] { hear(notice); };
                },
                [this](int neighbour, Fate fate, const std::string& cause) {
                  std::vector<int> lost;
                  for (int rank = 0; rank < std::ssize(hosts_); ++rank) {
                    if (fate == Fate::silent ? hosts_[rank] == hosts_[neighbour]
                                             : rank == neighbour)
                      lost.push_back(rank);
                  }
                  report_loss(lost, fate, cause);
                }});
  gossip_.mend(fates_);
}

void Monitor::run() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    const auto guarded = [&](const auto& work) {
      try {
        work();
      } catch (...) {
        for (auto& [id, entry] : groups_) entry.health->fail(current_error());
      }
    };
    guarded([&] { listen(); });
    for (auto& group : groups_) guarded([&] { group.second.watch.tick(); });
    while (!early_.empty() && early_.front().first < Clock::now()) early_.pop_front();
    ticked_.notify_all();

    std::vector<pollfd> interests = gossip_.interests();
    interests.push_back({alarm_.get(), POLLIN, 0});
    const milliseconds time = gossip_.is_busy() ? kBusyTick : kTick;
    lock.unlock();
    poll_for(interests, time);
    eventfd_t count = 0;
    eventfd_read(alarm_.get(), &count);
    lock.lock();
  }
}

}  // namespace tutti
