// ncclGroupStart and ncclGroupEnd. One thread may drive several ranks, whose calls can block until
// the others have made theirs. So each rank's calls get a thread.

#include "group.h"

#include <algorithm>
#include <condition_variable>
#include <future>
#include <span>

#include "placement.h"
#include "threads.h"

namespace tutti::nccl {
namespace {

class Worker {
 public:
  Worker() {
    const BlockedSignals blocked;
    std::thread([inbox = inbox_] {
      for (std::unique_lock lock(inbox->mutex);;) {
        inbox->changed.wait(lock, [&] { return inbox->job.valid() || inbox->closed; });
        if (inbox->closed) return;
        std::exchange(inbox->job, {})();
      }
    }).detach();
  }
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() {
    const std::lock_guard lock(inbox_->mutex);
    inbox_->closed = true;
    inbox_->changed.notify_one();
  }

  std::future<void> run(std::packaged_task<void()> job) {
    const std::lock_guard lock(inbox_->mutex);
    inbox_->job = std::move(job);
    inbox_->changed.notify_one();
    return inbox_->job.get_future();
  }

 private:
  struct Inbox {
    std::mutex mutex;
    std::condition_variable changed;
    std::packaged_task<void()> job;
    bool closed = false;
  };
  std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();
};

thread_local int depth = 0;
std::vector<Task>& deferred() { return of_this_thread<std::vector<Task>>(); }
std::list<Worker>& workers() { return of_this_thread<std::list<Worker>>(); }

using Tasks = std::vector<const Task*>;

bool overlap(const Buffer& a, const Buffer& b) {
  const auto first = reinterpret_cast<uintptr_t>(a.data());
  const auto second = reinterpret_cast<uintptr_t>(b.data());
  return std::max(first, second) < std::min(first + a.bytes(), second + b.bytes());
}

void order(int device, cudaStream_t leader, cudaStream_t follower) {
  if (leader == follower) return;
  const cuda::Event event(device);
  event.record(leader);
  cuda::wait(follower, event);
}

// One rank's messages, together, on the stream of one of them.
void exchange(const Tasks& tasks) {
  const auto has_data = [](const Task* task) {
    return std::get<Message>(task->what).buffer.count() > 0;
  };
  const auto found = std::find_if(tasks.begin(), tasks.end(), has_data);
  const Task& lead = found != tasks.end() ? **found : *tasks[0];
  Rank& rank = *lead.rank;
  Placement place(rank, lead.on_device, lead.stream);
  std::vector<Receive> receives;
  for (const Task* task : tasks) {
    if (lead.on_device) order(*rank.device(), task->stream, lead.stream);
    auto [buffer, peer, sending] = std::get<Message>(task->what);
    if (sending) continue;
    // PyTorch's pipelines take two messages into one buffer. As in NCCL, either may stay.
    for (const Receive& other : receives) {
      if (overlap(other.out, buffer) && other.out.data() == buffer.data() &&
          other.out.bytes() == buffer.bytes())
        buffer = {place.temporary(buffer.bytes()), buffer.count(), buffer.type()};
    }
    receives.push_back({buffer, peer});
  }
  std::vector<Send> sends;
  for (const Task* task : tasks) {
    auto [buffer, peer, sending] = std::get<Message>(task->what);
    if (!sending) continue;
    // NCCL lets a program send from the buffer that it receives into.
    for (const Receive& receive : receives) {
      if (!overlap(buffer, receive.out)) continue;
      void* copy = place.temporary(buffer.bytes());
      place.copy(copy, buffer);
      buffer = {copy, buffer.count(), buffer.type()};
    }
    sends.push_back({buffer, peer});
  }
  rank.note(rank.comm().exchange(sends, receives, {.stream = place.stream()}));
  for (const Task* task : tasks) {
    if (lead.on_device) order(*rank.device(), lead.stream, task->stream);
  }
}

// Collectives in order, then messages: ranks differ in which of those they have.
void run(const Tasks& tasks) {
  for (const Task* task : tasks) {
    if (const auto* call = std::get_if<std::function<void()>>(&task->what)) (*call)();
  }
  std::vector<Tasks> messages;
  for (const Task* task : tasks) {
    if (!std::holds_alternative<Message>(task->what)) continue;
    const auto same = std::find_if(messages.begin(), messages.end(),
                                   [&](const Tasks& list) { return list[0]->rank == task->rank; });
    (same != messages.end() ? *same : messages.emplace_back()).push_back(task);
  }
  for (const Tasks& list : messages) exchange(list);
}

// Tasks of one rank or one stream stay together, and so in order.
std::vector<Tasks> separate(std::span<const Task> tasks) {
  std::vector<Tasks> lanes;
  for (const Task& task : tasks) {
    const auto is_tied = [&](const Task* other) {
      return other->rank == task.rank ||
             (other->on_device && task.on_device && other->stream == task.stream &&
              other->rank->device() == task.rank->device());
    };
    Tasks* own = nullptr;
    for (Tasks& lane : lanes) {
      if (std::none_of(lane.begin(), lane.end(), is_tied)) continue;
      if (own == nullptr) own = &lane;
      if (own == &lane) continue;
      own->insert(own->end(), lane.begin(), lane.end());
      std::sort(own->begin(), own->end());
      lane.clear();
    }
    (own != nullptr ? *own : lanes.emplace_back()).push_back(&task);
  }
  std::erase(lanes, Tasks());
  return lanes;
}

void run_all(std::span<const Task> tasks) {
  const std::vector<Tasks> lanes = separate(tasks);
  if (lanes.size() == 1) return run(lanes[0]);
  for (const Task& task : tasks) {
    if (task.stream == cudaStreamPerThread)
      throw Error(ErrorCode::unsupported,
                  "a group of several ranks cannot use cudaStreamPerThread");
  }
  workers().resize(std::max(workers().size(), lanes.size()));
  std::vector<std::future<void>> results;
  results.reserve(lanes.size());
  for (auto worker = workers().begin(); const Tasks& lane : lanes)
    results.push_back((worker++)->run(std::packaged_task<void()>([&] { run(lane); })));
  for (const auto& result : results) result.wait();
  for (auto& result : results) result.get();
}

}  // namespace

void submit(Task task) {
  if (depth > 0)
    deferred().push_back(std::move(task));
  else
    run({&task});
}

}  // namespace tutti::nccl

using namespace tutti::nccl;

extern "C" {

ncclResult_t ncclGroupStart() {
  ++depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  return guarded([] {
    if (depth == 0) throw tutti::Error(tutti::ErrorCode::unsupported, "no group is open");
    if (--depth == 0) run_all(std::exchange(deferred(), {}));
  });
}

ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* /*info*/) {
  if (depth > 0 && --depth == 0) deferred().clear();
  return static_cast<ncclResult_t>(report_unsupported("ncclGroupSimulateEnd"));
}

}  // extern "C"
