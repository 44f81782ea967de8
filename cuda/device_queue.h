#pragma once

#include <map>
#include <mutex>

#include <tutti/cuda/stream.h>

#include "collective/host_comm.h"
#include "cuda/engine.h"
#include "cuda/kernels/context.h"
#include "cuda/runtime/stream_mem_ops.h"

namespace tutti::cuda {

// The stream that a call is queued on, and how the call signals its completion to the host.
struct StreamOp {
  cudaStream_t stream;
  Status* status;
  uint64_t completion_id;  // For `status->done`, after the call's last step. 0: write nothing.

  bool is_captured = false;  // Replays signal nothing.

  // For any step of a call but the last.
  StreamOp without_completion() const { return {stream, status, 0, is_captured}; }
  // For a call whose last step is not a kernel, which would write the ID itself.
  void signal_completion(StreamMemOps mem_ops = {}) const {
    if (completion_id != 0) mem_ops.write(status->done, completion_id);
    mem_ops.queue(stream);
  }
};

// A default stream has the same handle on every GPU.
struct DeviceStream {
  int device;
  cudaStream_t stream;

  bool operator==(const DeviceStream&) const = default;
};

// Keeps a communicator's device calls in the order of issue, whatever their streams, and tells when
// they are done. It needs no event per call: each call ends by writing its completion ID, which
// counts from 1, to a pinned page that the host reads.
class DeviceQueue final : public Completion, private WatchedWait {
 public:
  // `device` must be current.
  DeviceQueue(HostComm& host_comm, int device);

  // Refuses a stream of another device. `device` must be current, here and below.
  StreamInfo validate(int device, StreamView stream);
  // The communicator's own stream if none is given, behind CUDA's default stream.
  cudaStream_t resolve(int device, StreamView stream);
  // Makes later work on `follower` wait for what is on `leader`.
  void order(DeviceStream leader, DeviceStream follower);
  const Stream& own_stream(int device) { return streams_[device]; }
  // The monitor cannot tell which message waits, so it takes the longest timeout of those that may
  // be open. Returns that.
  milliseconds note_message_timeout(const StreamInfo& where, milliseconds timeout);

  // Orders a call behind the earlier ones, and has `enqueue(StreamOp)` queue its steps. With
  // `blocks`, waits for it.
  template <class Enqueue>
  Work submit(const StreamInfo& where, bool blocks, Enqueue enqueue) {
    const StreamOp stream_op = open(where);
    try {
      enqueue(stream_op);
    } catch (...) {
      abandon(stream_op);
      throw;
    }
    return close(where, stream_op, blocks);
  }

  // Waits until the GPU has let go of all calls. False if it has not, well after a failure.
  bool drain();
  // The same for the last time. Kernels then keep their own deadlines.
  bool finish();
  // Gives back what it holds of CUDA. Works may still ask about their calls.
  void retire();

  // A call that has failed is done only when the GPU has passed it.
  bool reached(uint64_t completion_id) override {
    return read(status_->done) >= completion_id ||
           (health().failed() && (is_lost_ || find_fault()));
  }
  void block_stream(uint64_t completion_id, StreamView stream) override;
  // Says that calls can only finish while other processes have time slices on `device`.
  void note_time_sliced(int device);

 private:
  StreamOp open(const StreamInfo& where);
  Work close(const StreamInfo& where, const StreamOp& stream_op, bool blocks);
  void abandon(const StreamOp& stream_op);
  const Event& event(int device);

  void watch(int device);
  bool find_fault();
  void await_unless_failed(uint64_t completion_id);
  void sleep_on(uint64_t completion_id, microseconds time) override;
  std::optional<Stall> stall() override;
  void unblock() override;
  std::optional<Error> pending_error() override;

  std::vector<int> local_ranks_;  // The ranks of this host, which is whom a kernel waits for.
  Pinned<Status> status_;
  DeviceStreams streams_;
  std::map<int, Event> events_;
  Log log_;
  std::mutex watched_mutex_;
  std::map<int, cudaStream_t> watched_;  // By device: the stream that is asked about faults.
  std::atomic<uint64_t> last_completion_id_{0};  // These four publish nothing.
  std::atomic<bool> is_lost_{false};             // No further completion ID will be written.
  std::atomic<bool> has_overrun_{false};         // A drain has waited in vain.
  std::atomic<bool> may_replay_{false};  // A call is in a graph, and no failure has been logged.
  std::atomic<milliseconds> message_timeout_{0ms};
  uint64_t last_message_ = 0;  // Its completion ID.

  // A stream ID that is known to belong to a device, which saves asking CUDA again.
  std::pair<unsigned long long, int> known_stream_{0, -1};
  // The IDs of the last queued call's stream, and of the last captured call's capture.
  unsigned long long last_stream_ = 0;
  unsigned long long last_capture_ = 0;
  std::map<int, Event> captured_;  // By device: after its last call in that capture.
  int captured_device_ = 0;        // Of the last captured call.

  std::mutex time_sliced_mutex_;
  std::optional<int> time_sliced_device_;  // None once retired.

  std::optional<WaitRegistration> registration_;
};

}  // namespace tutti::cuda
