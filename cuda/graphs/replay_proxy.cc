#include "cuda/graphs/replay_proxy.h"

#include "collective/trace.h"
#include "core/threads.h"
#include "cuda/graphs/graph_memory.h"

namespace tutti::cuda {
namespace {

// The most that a replay waits for an idle thread to wake.
constexpr microseconds kMaxDoorbellSleep = 200us;
// How often the thread looks for graphs that have been destroyed.
constexpr auto kSweepInterval = 1s;

}  // namespace

ReplayProxy::ReplayProxy(HostComm& host_comm, Status& status)
    : status_(status),
      oversubscribed_(host_comm.health()->oversubscribed()),
      host_comm_(&host_comm) {
  write(status_.is_answered, 1);
  thread_ = start_thread("tutti-replay", [this] { run(); });
}

ReplayProxy::~ReplayProxy() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  has_entries_.notify_one();
  thread_.join();
}

void ReplayProxy::add_task(cudaStream_t stream, unsigned long long capture_id, Task task,
                           std::initializer_list<uint64_t*> cleared) {
  const auto token = std::make_shared<char>();
  retain_in_graph(stream, token);
  {
    const std::lock_guard lock(mutex_);
    entries_[++last_entry_] = {std::move(task), {}, token};
    last_capture_ = capture_id;
  }
  has_entries_.notify_one();
  StreamMemOps mem_ops;
  mem_ops.wait(status_.is_answered, 1).write(status_.is_answered, 0);
  for (uint64_t* word : cleared) mem_ops.write(*word, 0);
  mem_ops.write(status_.doorbell, last_entry_).queue(stream);
}

void ReplayProxy::add_call(cudaStream_t stream, unsigned long long capture_id, CapturedCall call) {
  if (last_capture_ != capture_id) add_task(stream, capture_id, [](ReplayProxy&) {});
  const std::lock_guard lock(mutex_);
  Entry& entry = entries_.at(last_entry_);
  entry.calls.push_back(std::move(call));
  if (const auto signature = std::exchange(noted_signature_, {}))
    entry.signatures.push_back(*signature);
}

void ReplayProxy::close() {
  // The last replay may have ended before it was counted.
  for (const Countdown countdown(1s); read(status_.is_answered) == 0 && !countdown.is_over();)
    std::this_thread::sleep_for(kMaxDoorbellSleep);
  const std::lock_guard lock(host_mutex_);
  replay_comm_.reset();
  host_comm_ = nullptr;
}

bool ReplayProxy::attempt(const std::function<void()>& work) {
  const std::lock_guard lock(host_mutex_);
  if (host_comm_ == nullptr || host_comm_->health()->failed()) return false;
  try {
    work();
    return true;
  } catch (...) {
    host_comm_->health()->fail(current_error());
    return false;
  }
}

HostComm& ReplayProxy::comm(const Call& call) {
  if (!replay_comm_) replay_comm_ = host_comm_->open_for_replays(call);
  return *replay_comm_;
}

void ReplayProxy::await(const uint64_t& word, uint64_t value) const {
  for (Backoff backoff(oversubscribed_); read(word) < value && !is_stopping_;)
    sleep_between_polls(backoff.next() / 4);
}

// Forgets the tasks of destroyed graphs, and sleeps while there are no others. A graph's last
// replay may end before its doorbell is answered.
void ReplayProxy::sweep() {
  std::unique_lock lock(mutex_);
  std::erase_if(entries_, [&](const auto& entry) {
    return entry.second.graph.expired() && read(status_.doorbell) != entry.first;
  });
  has_entries_.wait(lock, [&] { return is_stopping_ || !entries_.empty(); });
  sweep_at_ = Clock::now() + kSweepInterval;
}

// Null once the thread should end.
const ReplayProxy::Entry* ReplayProxy::await_doorbell() {
  if (Clock::now() > sweep_at_) sweep();
  for (Backoff backoff(oversubscribed_); !is_stopping_;) {
    if (const uint64_t number = read(status_.doorbell)) {
      write(status_.doorbell, 0);
      const std::lock_guard lock(mutex_);
      return &entries_.at(number);
    }
    const microseconds time = backoff.next();
    if (time == 0us) continue;
    std::this_thread::sleep_for(std::min(time, kMaxDoorbellSleep));
    if (Clock::now() > sweep_at_) sweep();
  }
  return nullptr;
}

void ReplayProxy::run() {
  while (const Entry* entry = await_doorbell()) {
    attempt([&] {
      for (const CapturedCall& call : entry->calls) {
        host_comm_->health()->recorder().count_replays(call.counts.calls, call.counts.bytes);
        if (Trace* trace = host_comm_->job()->trace())
          trace->mark(call.name, host_comm_->id(), fmt::format(R"("replay":"{}")", call.details));
      }
    });
    entry->task(*this);
    for (const uint64_t signature : entry->signatures) history_ = mix(history_, signature);
    write(status_.is_answered, 1);
  }
}

}  // namespace tutti::cuda
