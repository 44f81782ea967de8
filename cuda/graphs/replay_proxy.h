#pragma once

#include <condition_variable>
#include <map>

#include "collective/host_comm.h"
#include "collective/poll.h"
#include "cuda/runtime/stream_mem_ops.h"

namespace tutti::cuda {

// What counters and traces say of a captured call.
struct CapturedCall {
  ReplayCounts counts;
  const char* name;
  std::string details;
};

// A thread that does the host's part of captured calls, each time a graph replays them. The stream
// writes the number of a task to a doorbell, after it has waited for the last task to end.
//
// A stream waits for this thread whatever happens. So it makes no CUDA call, and it goes on
// answering after a failure, and after the communicator has been closed.
class ReplayProxy {
 public:
  using Task = std::function<void(ReplayProxy&)>;

  ReplayProxy(HostComm& host_comm, Status& status);
  ~ReplayProxy();

  // During a capture: has `task` run whenever the graph gets here. The stream writes 0 to each of
  // `cleared` before that, when no task is running.
  void add_task(cudaStream_t stream, unsigned long long capture_id, Task task,
                std::initializer_list<uint64_t*> cleared = {});
  // During a capture: has each replay count and trace `call`. It rides on the graph's last task.
  void add_call(cudaStream_t stream, unsigned long long capture_id, CapturedCall call);
  // During a capture: the next `add_call` is for `call`, which becomes part of the history of
  // replays. All ranks must note the same calls.
  void note_for_history(const Call& call) { noted_signature_ = call.signature; }
  // Ends all use of the communicator.
  void close();

  // The rest is for tasks.

  // Runs `work`, unless the communicator has failed or is closed. An exception fails it. Returns
  // whether the work was done.
  bool attempt(const std::function<void()>& work);
  // For `work`: where its collectives run. The first use is collective.
  HostComm& comm(const Call& call);
  // `call` with the history in its signature. A rank that only sends compares nothing, and what it
  // sent in one graph must not pass for a later replay of another.
  Call with_history(Call call) const {
    call.signature = mix(call.signature, history_);
    return call;
  }
  // Waits until this rank's own stream has written at least `value`.
  void await(const uint64_t& word, uint64_t value) const;

 private:
  struct Entry {
    Task task;
    std::vector<CapturedCall> calls;
    std::weak_ptr<void> graph;           // Expires with the graph.
    std::vector<uint64_t> signatures{};  // Of the noted calls that end with this task.
  };

  void sweep();
  const Entry* await_doorbell();
  void run();

  Status& status_;
  const bool oversubscribed_;
  std::atomic<bool> is_stopping_{false};  // Publishes nothing.

  std::optional<uint64_t> noted_signature_;
  uint64_t history_ = 0;  // The thread's: a hash of the noted calls that it has replayed.

  std::mutex host_mutex_;  // Guards these two.
  HostComm* host_comm_;    // Null once closed.
  std::unique_ptr<HostComm> replay_comm_;

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable has_entries_;
  std::map<uint64_t, Entry> entries_;  // By number. Only the thread erases them.
  uint64_t last_entry_ = 0;
  unsigned long long last_capture_ = 0;
  Deadline sweep_at_{};

  std::thread thread_;
};

}  // namespace tutti::cuda
