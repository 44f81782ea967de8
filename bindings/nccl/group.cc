// ncclGroupStart and ncclGroupEnd. One thread may drive several ranks, and a rank's call can block
// until the other ranks have made theirs. So a group runs each rank's calls on a separate thread.

#include "group.h"

#include <algorithm>
#include <condition_variable>
#include <future>
#include <span>

#include "call_scope.h"
#include "threads.h"

namespace tutti::nccl {
namespace {

// A thread that runs one job at a time.
class Worker {
 public:
  Worker() {
    const BlockedSignals blocked;
    std::thread([state = state_] {
      for (std::unique_lock lock(state->mutex);;) {
        state->changed.wait(lock, [&] { return state->job.valid() || state->closed; });
        if (state->closed) return;
        std::exchange(state->job, {})();
      }
    }).detach();
  }
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() {
    const std::lock_guard lock(state_->mutex);
    state_->closed = true;
    state_->changed.notify_one();
  }

  std::future<void> run(std::packaged_task<void()> job) {
    const std::lock_guard lock(state_->mutex);
    state_->job = std::move(job);
    state_->changed.notify_one();
    return state_->job.get_future();
  }

 private:
  struct State {
    std::mutex mutex;
    std::condition_variable changed;
    std::packaged_task<void()> job;
    bool closed = false;
  };
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

thread_local int depth = 0;
std::vector<Task>& deferred() { return per_thread<std::vector<Task>>(); }
std::list<Worker>& workers() { return per_thread<std::list<Worker>>(); }

using Tasks = std::vector<const Task*>;

bool overlap(const Buffer& a, const Buffer& b) {
  const auto first = reinterpret_cast<uintptr_t>(a.data());
  const auto second = reinterpret_cast<uintptr_t>(b.data());
  return std::max(first, second) < std::min(first + a.bytes(), second + b.bytes());
}

void order_streams(int device, cudaStream_t earlier, cudaStream_t later) {
  if (earlier == later) return;
  const cuda::Event event(device);
  event.record(earlier);
  cuda::wait(later, event);
}

// Runs one rank's sends and receives as one exchange, on the stream of the first that has data.
// Events order the other tasks' streams before and after the exchange.
void exchange(const Tasks& tasks) {
  const auto has_data = [](const Task* task) {
    return std::get<Message>(task->what).buffer.count() > 0;
  };
  const auto found = std::find_if(tasks.begin(), tasks.end(), has_data);
  const Task& lead = found != tasks.end() ? **found : *tasks[0];
  Rank& rank = *lead.rank;
  CallScope scope(rank, lead.on_device, lead.stream);
  std::vector<Receive> receives;
  for (const Task* task : tasks) {
    if (lead.on_device) order_streams(*rank.device(), task->stream, lead.stream);
    auto [buffer, peer, sending] = std::get<Message>(task->what);
    if (sending) continue;
    // PyTorch's pipelines receive two messages into one buffer. NCCL may leave either one there, so
    // the second goes to a temporary buffer and is dropped.
    for (const Receive& other : receives) {
      if (overlap(other.out, buffer) && other.out.data() == buffer.data() &&
          other.out.bytes() == buffer.bytes())
        buffer = {scope.temporary(buffer.bytes()), buffer.count(), buffer.type()};
    }
    receives.push_back({buffer, peer});
  }
  std::vector<Send> sends;
  for (const Task* task : tasks) {
    auto [buffer, peer, sending] = std::get<Message>(task->what);
    if (!sending) continue;
    // NCCL lets a program send from a buffer that it also receives into, so send from a copy.
    for (const Receive& receive : receives) {
      if (!overlap(buffer, receive.out)) continue;
      void* copy = scope.temporary(buffer.bytes());
      scope.copy(copy, buffer);
      buffer = {copy, buffer.count(), buffer.type()};
    }
    sends.push_back({buffer, peer});
  }
  rank.comm().exchange(sends, receives, {.stream = scope.stream()});
  for (const Task* task : tasks) {
    if (lead.on_device) order_streams(*rank.device(), lead.stream, task->stream);
  }
}

// Runs the collectives in order, and then each rank's sends and receives. Ranks have different
// sends and receives, so putting them last gives every rank the same order.
void run(const Tasks& tasks) {
  for (const Task* task : tasks) {
    if (task->rank->is_finalized()) throw_invalid("comm has been finalized");
  }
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

// Splits a group into queues that can run concurrently. Tasks with the same rank or the same stream
// go into one queue, in call order.
std::vector<Tasks> split_into_queues(std::span<const Task> tasks) {
  std::vector<Tasks> queues;
  for (const Task& task : tasks) {
    const auto is_ordered_with = [&](const Task* other) {
      return other->rank == task.rank ||
             (other->on_device && task.on_device && other->stream == task.stream &&
              other->rank->device() == task.rank->device());
    };
    Tasks* own = nullptr;
    for (Tasks& queue : queues) {
      if (std::none_of(queue.begin(), queue.end(), is_ordered_with)) continue;
      if (own == nullptr) own = &queue;
      if (own == &queue) continue;
      own->insert(own->end(), queue.begin(), queue.end());
      std::sort(own->begin(), own->end());
      queue.clear();
    }
    (own != nullptr ? *own : queues.emplace_back()).push_back(&task);
  }
  std::erase(queues, Tasks());
  return queues;
}

void run_all(std::span<const Task> tasks) {
  const std::vector<Tasks> queues = split_into_queues(tasks);
  if (queues.size() == 1) return run(queues[0]);
  for (const Task& task : tasks) {
    if (task.stream == cudaStreamPerThread)
      throw Error(ErrorCode::unsupported,
                  "a group of several ranks cannot use cudaStreamPerThread");
  }
  workers().resize(std::max(workers().size(), queues.size()));
  std::vector<std::future<void>> results;
  results.reserve(queues.size());
  for (auto worker = workers().begin(); const Tasks& queue : queues)
    results.push_back((worker++)->run(std::packaged_task<void()>([&] { run(queue); })));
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
