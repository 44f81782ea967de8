#pragma once

#include "cuda/buffer_uses.h"
#include "cuda/queue_context.h"
#include "cuda/stream_op.h"

namespace tutti::cuda {

class DeviceQueue;

// What a queue must know of a call.
struct Submission {
  const StreamInfo& where;
  const Call& call;
  bool is_blocking;
  // It is one kernel, which takes its turn with replays and counts its own.
  bool is_one_kernel = false;
  std::span<const BufferUse> buffers{};
  std::span<const P2pOp> messages{};       // Of a call that has no sequence number.
  std::span<DeviceQueue* const> joined{};  // The further queues in whose order it stands.
  std::span<DeviceQueue* const> all{};     // All of the communicator's.
};

// Keeps some device calls in the order of issue, whatever their streams, and tells when they are
// done. A communicator has one queue for its collectives, and one for each direction of messages to
// or from each peer, so that none of them holds up another. Calls in different queues wait for each
// other only if one writes memory that the other uses.
//
// It needs no event per call: each call ends by writing its completion ID, which counts from 1, to
// pinned memory that the host reads. The host does not see a graph's launch. So once a call has
// been captured, each call waits for an event and records it, which CUDA orders by launch.
class DeviceQueue final : public Completion, private WatchedWait {
 public:
  DeviceQueue(HostComm& host_comm, std::shared_ptr<QueueContext> context, size_t index);

  QueueContext& context() const { return *context_; }
  Status& status() const { return status_; }
  // The queue's own stream if none is given, behind CUDA's default stream. `device` must be
  // current, here and below.
  cudaStream_t resolve(int device, StreamView stream);
  void order(DeviceStream leader, DeviceStream follower) { context_->order(leader, follower); }
  const Stream& own_stream(int device) { return streams_[device]; }
  // The monitor cannot tell which message a kernel waits for. So it takes the longest timeout of
  // those that may be open, or with none, of those in graphs.
  void note_message_timeout(const StreamInfo& where, milliseconds timeout);

  // Orders a call behind the earlier ones, and has `enqueue(StreamOp)` queue its steps.
  template <class Enqueue>
  Work submit(const Submission& submission, Enqueue enqueue) {
    const StreamOp stream_op = open(submission);
    try {
      enqueue(stream_op);
    } catch (...) {
      abandon(stream_op);
      throw;
    }
    return close(submission, stream_op);
  }

  // Waits until the GPU has let go of all calls. False if it has not, well after a failure.
  bool drain();
  // After the last drain. Replays that come later give up at their first long wait.
  void detach();
  // Once no graph is left.
  void retire();

  // A call that has failed is done only when the GPU has passed it.
  bool reached(uint64_t completion_id) override {
    return read(status_.done) >= completion_id || (health().failed() && context_->find_fault());
  }
  void block_stream(uint64_t completion_id, StreamView stream) override;
  void block_thread(uint64_t completion_id) override;

 private:
  // A call's place in the queue that it signals its completion to.
  struct Position {
    const uint64_t* done = nullptr;
    uint64_t completion_id = 0;
    unsigned long long stream_id = 0;

    bool operator==(const Position&) const = default;
    void await_on(cudaStream_t stream, unsigned long long id_of_stream) const;
  };
  struct OpenBuffer {
    BufferUse use;
    Position position;
  };
  // The same two in a capture.
  struct CapturedPosition {
    std::shared_ptr<Event> event;
    cudaStream_t stream = nullptr;

    void await_on(cudaStream_t other) const;
  };
  struct CapturedBuffer {
    BufferUse use;
    CapturedPosition position;
  };

  StreamOp open(const Submission& submission);
  StreamOp open_captured(const Submission& submission);
  Work close(const Submission& submission, const StreamOp& stream_op);
  void abandon(const StreamOp& stream_op);
  void await_buffers(const Submission& submission, cudaStream_t stream);
  void note_buffers(const Submission& submission);
  void await_captured_buffers(const Submission& submission) const;
  void close_captured(const Submission& submission);
  void make_turn(int device);
  void await_turn(const StreamOp& stream_op) const;
  void pass_turn(int device, const StreamOp& stream_op);

  bool has_open_message() const { return read(status_.done) < last_message_; }
  void await_unless_failed(uint64_t completion_id);
  void sleep_on(uint64_t completion_id, microseconds time) override;
  std::optional<Stall> stall() override;
  void unblock() override;
  std::optional<Error> pending_error() override;
  std::optional<Error> found_error() override;

  HostComm& host_comm_;           // Not for use once detached.
  std::vector<int> local_ranks_;  // The ranks of this host, which is whom a kernel waits for.
  std::shared_ptr<QueueContext> context_;
  Status& status_;
  DeviceStreams streams_;
  std::atomic<uint64_t> last_completion_id_{0};  // These two publish nothing.
  std::atomic<bool> has_overrun_{false};         // A drain has waited in vain.
  std::atomic<milliseconds> message_timeout_{0ms};
  std::atomic<milliseconds> replayed_message_timeout_{0ms};
  std::atomic<uint64_t> last_message_{0};  // Its completion ID.

  Position last_;                         // Of the last call in this queue's order.
  std::vector<OpenBuffer> open_buffers_;  // Of the calls that may be open, the oldest first.

  unsigned long long last_capture_ = 0;  // The capture of the last captured call.
  CapturedPosition last_captured_;
  std::vector<CapturedBuffer> captured_buffers_;  // Of its calls in that capture.
  std::map<int, Event> turns_;                    // By device: after its last call or replay.
  unsigned long long turn_capture_ = 0;           // The last capture that has waited for those.
  std::optional<ReplayProxy> proxy_;

  std::optional<WaitRegistration> registration_;
};

}  // namespace tutti::cuda
