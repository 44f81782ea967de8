#pragma once

#include <map>
#include <mutex>
#include <set>

#include <tutti/cuda/stream.h>

#include "collective/host_comm.h"
#include "cuda/engine.h"
#include "cuda/runtime/stream_mem_ops.h"

namespace tutti::cuda {

// A default stream has the same handle on every GPU.
struct DeviceStream {
  int device;
  cudaStream_t stream;

  bool operator==(const DeviceStream&) const = default;
};

// What the DeviceQueues of one communicator share. Their Works keep it alive.
class QueueContext {
 public:
  // `device` must be current, here and below.
  QueueContext(HostComm& host_comm, int device, size_t queues);

  Status& status(size_t queue) const { return statuses_.get()[queue]; }
  // For set-up and queries: no work on it may wait for another rank. All communicators share it,
  // since each further stream makes two of the program's more likely to meet in a hardware queue.
  const Stream& utility_stream(int device) const { return (*utility_streams_)[device]; }
  // Refuses a stream of another device.
  StreamInfo validate(int device, StreamView stream);
  // Makes later work on `follower` wait for what is on `leader`.
  void order(DeviceStream leader, DeviceStream follower);

  // Says that calls can only finish while other processes have time slices on `device`.
  void note_time_sliced(int device);
  bool is_time_sliced();
  // If so, makes `stream` wait until `word` reaches `value`.
  void block_stream(const uint64_t& word, uint64_t value, StreamView stream);

  // Fails the communicator if a kernel on one of this rank's GPUs has faulted. No completion ID may
  // then ever be written.
  bool find_fault();

  // Has the graph that `where` is being captured in hold `graph_token`.
  void note_capture(const StreamInfo& where);
  // Expired unless a graph with calls of this communicator lives.
  const std::weak_ptr<void>& graph_token() const { return graph_token_; }
  // Logs a failure once, if there are graphs.
  void warn_of_replays();
  // Waits for all work on the GPUs on which calls were captured.
  void await_replays();

  // Gives back what it holds of CUDA. Works may still ask about their calls.
  void retire();

 private:
  void watch(int device);

  std::shared_ptr<Health> health_;
  Log log_;
  Pinned<Status> statuses_;
  std::shared_ptr<DeviceStreams> utility_streams_;
  std::map<int, Event> events_;
  // A stream ID that is known to belong to a device, which saves asking CUDA again.
  std::pair<unsigned long long, int> known_stream_{0, -1};

  std::weak_ptr<void> graph_token_;
  unsigned long long last_capture_ = 0;
  std::set<int> captured_devices_;
  std::atomic<bool> may_replay_{false};  // These two publish nothing.
  std::atomic<bool> is_lost_{false};

  std::mutex mutex_;                       // Guards the rest.
  std::set<int> watched_;                  // The devices that are asked about faults.
  std::optional<int> time_sliced_device_;  // None once retired.
};

}  // namespace tutti::cuda
