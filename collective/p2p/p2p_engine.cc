#include "collective/p2p/p2p_engine.h"

#include "collective/health/diagnosis.h"

namespace tutti {
namespace {

// A program that polls its Work asks at least this often.
constexpr auto kInterestLasts = 300ms;
// A thread whose other messages keep it from sleeping shows its waits after so many sweeps.
constexpr unsigned kSweepsPerLook = 256;
constexpr size_t kMaxKeptDeliveries = 16;

}  // namespace

Post::Post(Group& group)
    : group_(group),
      sorter_(group.pair_mesh(), group.rank(), group.size()),
      interest_(std::make_shared<Interest>(group.size() + 1)),
      last_interest_(group.size() + 1) {
  group_.health()->attach(this);
}

Post::~Post() {
  finish();
  group_.health()->detach(this);
}

void Post::finish() {
  std::unique_lock lock(mutex_);
  thread_.stop(lock);
}

void Post::let_go() {
  const std::lock_guard lock(mutex_);
  sweep(nullptr);
}

bool Post::has_blocking_call() {
  const std::lock_guard lock(mutex_);
  return open_.size() > in_background_;
}

void Post::add_stalls(std::vector<Stall>& stalls) {
  const std::lock_guard lock(stalls_mutex_);
  stalls.insert(stalls.end(), stalls_.begin(), stalls_.end());
  stalls_wanted_.store(true, std::memory_order_relaxed);
}

void Post::publish_stalls() {
  stalls_wanted_.store(false, std::memory_order_relaxed);
  std::vector<Stall> stalls;
  sorter_.list_stalls(stalls);
  const Deadline now = Clock::now();
  ++looks_;
  for (Stall& stall : stalls) {
    const size_t index = stall.peer >= 0 ? stall.peer : group_.size();
    if ((*interest_)[index].exchange(false, std::memory_order_relaxed)) last_interest_[index] = now;
    stall.looks = looks_;
    stall.blocks = !stall.is_optional &&
                   (thread_.is_stopping() || now - last_interest_[index] < kInterestLasts);
  }
  const std::lock_guard lock(stalls_mutex_);
  stalls_ = std::move(stalls);
}

// For a lone rank, which has no monitor.
void Post::keep_own_deadlines() {
  std::vector<Stall> stalls;
  group_.health()->find_stalls(Deadline(own_clock_.look()), stalls);
  for (const Stall& stall : stalls) {
    if (stall.age() > stall.timeout) group_.health()->fail(unexplained_timeout(0, 0));
  }
}

std::shared_ptr<Delivery> Post::unused_delivery() {
  const auto found = std::find_if(finished_.begin(), finished_.end(),
                                  [](const auto& one) { return one.use_count() == 1; });
  if (found == finished_.end())
    return std::make_shared<Delivery>(group_.health(), group_.notifier(), interest_);
  // A copy: counting it orders us after its last user.
  std::shared_ptr<Delivery> delivery = *found;
  finished_.erase(found);
  return delivery;
}

void Post::retire(Delivery& delivery) {
  const size_t place = delivery.place;
  in_background_ -= delivery.in_background ? 1 : 0;
  open_.back()->place = place;
  std::swap(open_[place], open_.back());
  if (finished_.size() < kMaxKeptDeliveries) finished_.push_back(std::move(open_.back()));
  open_.pop_back();
}

Work Post::deliver(std::span<const Parcel> parcels, milliseconds timeout, bool async) {
  Health& health = *group_.health();
  std::unique_lock lock(mutex_);
  health.check();
  if (parcels.empty()) return {};
  const std::shared_ptr<Delivery> delivery = unused_delivery();
  delivery->fill(parcels);
  delivery->timeout = health.timeout_or_default(timeout);
  delivery->in_background = async;
  delivery->place = open_.size();
  open_.push_back(delivery);
  in_background_ += async ? 1 : 0;
  try {
    for (Delivery::Item& item : delivery->items) sorter_.add(item);
  } catch (...) {
    health.fail(current_error());
  }
  sweep(nullptr);

  if (!async) {
    drive(lock, delivery.get());
    health.check();
  } else if (!delivery->is_done()) {
    if (!pending_) pending_.emplace();
    thread_.wake([this] { run(); });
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
  if (health.failed() && !open_.empty()) {
    sorter_.clear();
    for (const auto& delivery : open_) delivery->abandon();
    open_.clear();
    in_background_ = 0;
  }
  const bool has_finished = !sorter_.finished().empty();
  for (Delivery* delivery : sorter_.finished()) retire(*delivery);
  sorter_.finished().clear();
  if (in_background_ == 0) pending_.reset();
  if (sorter_.has_new_break()) {
    publish_stalls();
    health.raise_alarm();
  } else if (has_finished && open_.empty() && !stalls_.empty()) {
    publish_stalls();
  }
  return moved;
}

void Post::drive(std::unique_lock<std::mutex>& lock, const Delivery* awaited) {
  Backoff backoff(group_.health()->crowded());
  std::vector<pollfd> wakeups;
  microseconds sleep = 0us;
  for (unsigned sweeps = 1; awaited != nullptr ? !awaited->is_done() : in_background_ > 0;
       ++sweeps) {
    wakeups.clear();
    const bool moved = sweep(sleep > 0us ? &wakeups : nullptr);
    if (sleep > 0us || sweeps % kSweepsPerLook == 0) {
      if (awaited != nullptr) awaited->show_interest();
      if (stalls_wanted_.load(std::memory_order_relaxed)) publish_stalls();
      if (group_.size() == 1) keep_own_deadlines();
    }
    lock.unlock();
    if (moved) {
      backoff.reset();
    } else if (sleep > 0us) {
      ExitHold::safe_point();
      // Another thread may take our data, or add work, and would not wake us.
      poll_for(wakeups, std::min(sleep, 1000us));
    }
    sleep = moved ? 0us : backoff.next();
    lock.lock();
  }
}

void Post::run() {
  std::unique_lock lock(mutex_, std::defer_lock);
  do {
    if (lock) lock.unlock();
    {
      const ExitHold::Scope on_user_memory(group_.health()->exit_hold());
      lock.lock();
      drive(lock, nullptr);
    }
  } while (thread_.wait_for_work(lock, [&] { return in_background_ > 0; }));
}

}  // namespace tutti
