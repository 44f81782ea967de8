#include "collective/pairs/post.h"

#include <algorithm>

#include "collective/health/verdict.h"
#include "core/error.h"
#include "core/threads.h"

namespace tutti {

Post::Post(Group& group) : group_(group), sorter_(group.pair_mesh(), group.rank(), group.size()) {
  group_.health()->attach(this);
}

Post::~Post() {
  finish();
  group_.health()->detach(this);
}

void Post::finish() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  news_.notify_one();
  if (thread_.joinable()) thread_.join();
}

// The wait that is nearest to its deadline. Health's lock is held here and taken under ours, so
// this must not wait for ours.
std::optional<Stall> Post::stall() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return last_stall_;
  const auto first = std::min_element(open_.begin(), open_.end(), [](const auto& a, const auto& b) {
    return a->deadline < b->deadline;
  });
  last_stall_.reset();
  if (first == open_.end()) return last_stall_;
  for (const Delivery::Item& item : (*first)->items) {
    if (!item.done && !last_stall_)
      last_stall_ =
          Stall{0, mix(item.id, sorter_.traffic(item.peer)), item.peer, false, (*first)->timeout};
  }
  return last_stall_;
}

std::shared_ptr<Delivery> Post::unused_delivery() {
  const auto found = std::find_if(finished_.begin(), finished_.end(),
                                  [](const auto& one) { return one.use_count() == 1; });
  if (found == finished_.end())
    return std::make_shared<Delivery>(group_.health(), group_.notifier());
  std::shared_ptr<Delivery> delivery =
      *found;  // A copy: counting it orders us after its last user.
  finished_.erase(found);
  return delivery;
}

Work Post::deliver(std::span<const Parcel> parcels, milliseconds timeout, bool async) {
  Health& health = *group_.health();
  std::unique_lock lock(mutex_);
  health.check();
  const std::shared_ptr<Delivery> delivery = unused_delivery();
  delivery->items.clear();
  for (const Parcel& parcel : parcels) delivery->items.push_back({parcel, delivery.get()});
  delivery->left = parcels.size();
  delivery->timeout = health.timeout_or_default(timeout);
  delivery->deadline = Clock::now() + delivery->timeout;
  delivery->in_background = async;
  open_.push_back(delivery);
  try {
    for (Delivery::Item& item : delivery->items) sorter_.add(item);
  } catch (...) {
    health.fail(current_error());
  }

  sweep(nullptr);
  if (!async) {
    drive(lock, [&] { return delivery->reached(0); });
    health.check();
  } else if (!delivery->reached(0)) {
    if (!running_) {
      if (thread_.joinable()) thread_.join();
      thread_ = start_thread([this] { run(); });
      running_ = true;
    }
    news_.notify_one();
  }
  return delivery->work(0);
}

bool Post::sweep(std::vector<pollfd>* wakeups) {
  Health& health = *group_.health();
  bool moved = false;
  try {
    if (!health.failed()) moved = sorter_.sweep(wakeups);
  } catch (...) {
    health.fail(current_error());
  }
  if (health.failed()) {
    sorter_.clear();
    for (const auto& delivery : open_) delivery->abandon();
  }
  std::erase_if(open_, [&](const auto& delivery) {
    if (!delivery->reached(0)) return false;
    if (finished_.size() < 16) finished_.push_back(delivery);
    return true;
  });
  return moved;
}

template <class Done>
void Post::drive(std::unique_lock<std::mutex>& lock, Done done) {
  Backoff backoff(group_.health()->crowded());
  std::vector<pollfd> wakeups;
  microseconds sleep = 0us;
  while (!done()) {
    wakeups.clear();
    const bool moved = sweep(sleep > 0us ? &wakeups : nullptr);
    // A lone rank has no monitor to keep its deadlines.
    if (group_.size() == 1 && !open_.empty() && Clock::now() > open_[0]->deadline)
      group_.health()->fail(unexplained_timeout(0, 0));
    lock.unlock();
    if (moved) backoff.reset();
    // Another thread may take our data, or add work, and would not wake us.
    else if (sleep > 0us)
      poll_for(wakeups, std::min(sleep, 1000us));
    sleep = moved ? 0us : backoff.next();
    lock.lock();
  }
}

void Post::run() {
  const auto idle = [&] {
    return std::none_of(open_.begin(), open_.end(),
                        [](const auto& one) { return one->in_background; });
  };
  std::unique_lock lock(mutex_);
  do {
    drive(lock, idle);
    news_.wait_for(lock, 1s, [&] { return stopping_ || !idle(); });
  } while (!idle());
  running_ = false;
}

}  // namespace tutti
