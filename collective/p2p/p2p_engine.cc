#include "collective/p2p/p2p_engine.h"

#include "collective/health/diagnosis.h"

namespace tutti {
namespace {

// A message counts as blocking for this long after the program last waited for it or polled it.
constexpr auto kAwaitedMarkLifetime = 300ms;
// A thread whose other messages keep it from sleeping shows its waits after so many sweeps.
constexpr unsigned kSweepsPerReport = 256;
// Finished requests are reused, up to this many, so that a warm call allocates nothing.
constexpr size_t kMaxPooledRequests = 16;
// Another thread may consume a sleeper's data, or add work, without waking it.
constexpr auto kMaxP2pSleep = 1000us;
// A microsecond or two, for which other threads' messages wait.
constexpr int kPollsWithoutRequest = 48;

// Stands for every blocking call that has returned. The completion ID is its source.
class Finished final : public Completion {
 public:
  using Completion::Completion;
  bool reached(uint64_t /*completion_id*/) override { return true; }
  int source(uint64_t completion_id) const override { return static_cast<int>(completion_id); }

 private:
  void sleep_on(uint64_t /*completion_id*/, microseconds /*time*/) override {}
};

}  // namespace

P2pEngine::P2pEngine(HostComm& host_comm)
    : host_comm_(host_comm),
      protocol_(host_comm.p2p_transports(), host_comm.rank(), host_comm.size()),
      finished_(std::make_shared<Finished>(host_comm.health(), host_comm.callback_thread())),
      awaited_peers_(std::make_shared<AwaitedPeers>(host_comm.size() + 1)),
      last_awaited_(host_comm.size() + 1) {
  host_comm_.health()->attach(this);
}

P2pEngine::~P2pEngine() {
  finish();
  host_comm_.health()->detach(this);
}

void P2pEngine::finish() {
  end_deferral();
  std::unique_lock lock(mutex_);
  thread_.stop(lock);
}

void P2pEngine::end_deferral() {
  const std::lock_guard lock(mutex_);
  if (std::none_of(open_.begin(), open_.end(), [](const auto& one) { return one->is_deferred; }))
    return;
  // A message that has already arrived is delivered.
  while (sweep(nullptr)) {
  }
  protocol_.cancel_deferred_receives();
  sweep(nullptr);
  for (const auto& request : open_) request->set_timeout(request->timeout);
}

void P2pEngine::release_buffers() {
  const std::lock_guard lock(mutex_);
  sweep(nullptr);
}

void P2pEngine::add_stalls(std::vector<Stall>& stalls) {
  const std::lock_guard lock(stalls_mutex_);
  stalls.insert(stalls.end(), stalls_.begin(), stalls_.end());
  stalls_wanted_.store(true, std::memory_order_relaxed);
}

void P2pEngine::publish_stalls() {
  stalls_wanted_.store(false, std::memory_order_relaxed);
  std::vector<Stall> stalls;
  protocol_.list_stalls(stalls);
  const Deadline now = Clock::now();
  ++polls_;
  for (Stall& stall : stalls) {
    const size_t index = stall.peer >= 0 ? stall.peer : host_comm_.size();
    if ((*awaited_peers_)[index].exchange(false, std::memory_order_relaxed))
      last_awaited_[index] = now;
    stall.polls = polls_;
    stall.blocks = stall.blocks && !stall.is_optional &&
                   (thread_.is_stopping() || now - last_awaited_[index] < kAwaitedMarkLifetime);
  }
  const std::lock_guard lock(stalls_mutex_);
  stalls_ = std::move(stalls);
}

// A group of one rank has no watchdog, so the engine times out its sends to self.
void P2pEngine::check_deadlines() {
  std::vector<Stall> stalls;
  host_comm_.health()->find_stalls(Deadline(own_clock_.elapsed()), stalls);
  for (const Stall& stall : stalls) {
    if (stall.age() > stall.timeout) host_comm_.health()->fail(unexplained_timeout(0, 0));
  }
}

std::shared_ptr<P2pRequest> P2pEngine::acquire_request() {
  const auto found = std::find_if(request_pool_.begin(), request_pool_.end(),
                                  [](const auto& one) { return one.use_count() == 1; });
  if (found == request_pool_.end())
    return std::make_shared<P2pRequest>(host_comm_.health(), host_comm_.callback_thread(),
                                        awaited_peers_);
  // Copy rather than move: unlike use_count, updating the count orders this thread after the
  // request's last user.
  std::shared_ptr<P2pRequest> request = *found;
  request_pool_.erase(found);
  return request;
}

void P2pEngine::retire(P2pRequest& request) {
  const size_t open_index = request.open_index;
  in_background_ -= request.in_background ? 1 : 0;
  open_.back()->open_index = open_index;
  std::swap(open_[open_index], open_.back());
  if (request_pool_.size() < kMaxPooledRequests) request_pool_.push_back(std::move(open_.back()));
  open_.pop_back();
}

// A request costs more than a short message takes to cross shared memory. So this does without one
// for as long as it can, and returns the rest. Sends go first, since the peer may wait for them.
std::span<const P2pOp> P2pEngine::finish_at_once(std::span<const P2pOp> ops) {
  const int polls = host_comm_.health()->oversubscribed() ? 1 : kPollsWithoutRequest;
  size_t send = 0;
  while (send < ops.size() && (!ops[send].sending || protocol_.try_send_now(ops[send]))) ++send;
  size_t receive = 0;
  while (send == ops.size() && receive < ops.size() &&
         (ops[receive].sending || protocol_.try_receive_now(ops[receive], polls)))
    ++receive;
  unfinished_.clear();
  for (size_t i = receive; i < ops.size(); ++i) {
    if (!ops[i].sending || i >= send) unfinished_.push_back(ops[i]);
  }
  return unfinished_;
}

Work P2pEngine::submit(std::span<const P2pOp> ops, milliseconds timeout, bool async,
                       bool defer_timeout) {
  Health& health = *host_comm_.health();
  std::unique_lock lock(mutex_);
  health.check();
  if (ops.empty()) return {};
  const bool is_one_receive = ops.size() == 1 && !ops[0].sending;
  const std::span<const P2pOp> rest = !async && open_.empty() ? finish_at_once(ops) : ops;
  if (rest.empty()) return finished_->work(is_one_receive ? ops[0].peer : any_source);
  const std::shared_ptr<P2pRequest> request = acquire_request();
  request->fill(rest);
  request->timeout = health.timeout_or_default(timeout);
  request->is_deferred = defer_timeout && !health.is_closing();
  request->in_background = async;
  request->open_index = open_.size();
  open_.push_back(request);
  in_background_ += async ? 1 : 0;
  try {
    for (P2pRequest::Item& item : request->items) protocol_.add(item);
  } catch (...) {
    health.fail(current_error());
  }
  sweep(nullptr);

  if (!async) {
    progress_until_done(lock, request.get());
    health.check();
    return finished_->work(is_one_receive ? request->items[0].peer : any_source);
  }
  if (!request->is_done()) {
    if (!pending_) pending_.emplace();
    thread_.wake("tutti-p2p", [this] { run(); });
  }
  return request->work(0);
}

bool P2pEngine::sweep(std::vector<pollfd>* wakeups) {
  Health& health = *host_comm_.health();
  bool moved = false;
  try {
    if (!health.failed()) moved = protocol_.sweep(wakeups);
  } catch (...) {
    health.fail(current_error());
  }
  if (health.failed() && !open_.empty()) {
    protocol_.clear();
    for (const auto& request : open_) request->abandon();
    open_.clear();
    in_background_ = 0;
  }
  const bool has_finished = !protocol_.finished().empty();
  for (P2pRequest* request : protocol_.finished()) retire(*request);
  protocol_.finished().clear();
  if (in_background_ == 0) pending_.reset();
  if (protocol_.take_new_error()) {
    publish_stalls();
    health.wake_monitor();
  } else if (has_finished && open_.empty() && !stalls_.empty()) {
    publish_stalls();
  }
  return moved;
}

void P2pEngine::progress_until_done(std::unique_lock<std::mutex>& lock, const P2pRequest* awaited) {
  Backoff backoff(host_comm_.health()->oversubscribed());
  std::vector<pollfd> wakeups;
  microseconds sleep = 0us;
  for (unsigned sweeps = 1; awaited != nullptr ? !awaited->is_done() : in_background_ > 0;
       ++sweeps) {
    wakeups.clear();
    const bool moved = sweep(sleep > 0us ? &wakeups : nullptr);
    if (awaited != nullptr && awaited->is_done()) return;
    if (sleep > 0us || sweeps % kSweepsPerReport == 0) {
      if (awaited != nullptr) awaited->mark_awaited();
      if (stalls_wanted_.load(std::memory_order_relaxed)) publish_stalls();
      if (host_comm_.size() == 1) check_deadlines();
    }
    lock.unlock();
    if (moved) {
      backoff.reset();
    } else if (sleep > 0us) {
      ExitHold::safe_point();
      WaitHook::run();
      poll_for(wakeups, std::min(sleep, kMaxP2pSleep));
    }
    sleep = moved ? 0us : backoff.next();
    lock.lock();
  }
}

void P2pEngine::run() {
  std::unique_lock lock(mutex_, std::defer_lock);
  do {
    if (lock) lock.unlock();
    {
      const ExitHold::Scope on_user_memory(host_comm_.health()->exit_hold());
      lock.lock();
      progress_until_done(lock, nullptr);
    }
  } while (thread_.wait_for_work(lock, [&] { return in_background_ > 0; }));
}

}  // namespace tutti
