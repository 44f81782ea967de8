#pragma once

#include <map>
#include <mutex>

#include <tutti/cuda/stream.h>

#include "collective/host_comm.h"
#include "cuda/kernels/kernels.h"
#include "cuda/runtime/stream_mem_ops.h"

namespace tutti::cuda {

// Where one call goes, and how it says that it is done.
struct Slot {
  cudaStream_t stream;
  Status* status;
  uint64_t ticket;  // For `status->done`, after the call's last step. 0: write nothing.

  Slot without_ticket() const { return {stream, status, 0}; }
  // For a call whose last step is no kernel that writes the ticket itself.
  void finish(Signals signals = {}) const {
    if (ticket != 0) signals.write(status->done, ticket);
    signals.queue(stream);
  }
};

// A default stream has the same handle on every GPU.
struct DeviceStream {
  int device;
  cudaStream_t stream;

  bool operator==(const DeviceStream&) const = default;
};

// Keeps a communicator's device calls in the order of issue, whatever their streams, and tells when
// they are done. It needs no event per call: the calls write tickets to a page that the host reads.
class Lane final : public Timeline, private Probe {
 public:
  // `device` must be current.
  Lane(Group& group, int device);

  // Refuses a stream of another device. Returns whether the stream is being captured. `device` must
  // be current, here and below.
  bool vet(int device, StreamView stream);
  bool is_capturing() const { return vetted_capture_ != 0; }
  // The communicator's own stream if none is given, behind CUDA's default stream.
  cudaStream_t resolve(int device, StreamView stream);
  // Makes later work on `follower` wait for what is on `leader`.
  void order(DeviceStream leader, DeviceStream follower);
  const Stream& own_stream(int device) { return streams_[device]; }
  // The monitor cannot tell which message waits, so it takes the longest timeout of those that may
  // be open. Returns that.
  milliseconds note_message_timeout(milliseconds timeout);

  // Calls `enqueue(slot)` for the stream that was vetted last.
  template <class Enqueue>
  Work submit(int device, StreamView stream, bool blocks, Enqueue enqueue) {
    const Slot slot = open(device, stream);
    try {
      enqueue(slot);
    } catch (...) {
      abandon(slot);
      throw;
    }
    return close(device, slot, blocks);
  }

  // Waits until the GPU has let go of all calls. False if it has not, well after a failure.
  bool drain();
  // The same for the last time. Kernels then keep their own deadlines.
  bool finish();
  // Gives back what it holds of CUDA. Works may still ask about their tickets.
  void retire();

  // A call that has failed is done only when the GPU has passed it.
  bool reached(uint64_t ticket) override {
    return read(status_->done) >= ticket || (health().failed() && (is_lost_ || find_fault()));
  }
  void give_way(uint64_t ticket, StreamView stream) override;
  // Says that calls need other processes to have their turns on `device`.
  void note_shared(int device);

 private:
  Slot open(int device, StreamView stream);
  Work close(int device, const Slot& slot, bool blocks);
  void abandon(const Slot& slot);
  const Event& event(int device);

  bool find_fault();
  void await_unless_failed(uint64_t ticket);
  void nap(uint64_t ticket, microseconds time) override;
  std::optional<Stall> stall() override;
  void release() override;
  std::optional<Error> doubt() override;

  int device_;
  std::vector<int> neighbours_;  // The ranks of this host, which is whom a kernel waits for.
  Pinned<Status> status_;
  DeviceStreams streams_;
  std::map<int, Event> events_;
  Log log_;
  cudaStream_t first_stream_;
  std::atomic<uint64_t> tickets_{0};      // These four publish nothing.
  std::atomic<bool> is_lost_{false};      // No further ticket will be written.
  std::atomic<bool> has_overrun_{false};  // A drain has waited in vain.
  std::atomic<bool> may_replay_{false};   // A call is in a graph, and no failure has been logged.
  std::atomic<milliseconds> message_timeout_{0ms};
  uint64_t last_message_ = 0;  // Its ticket.

  unsigned long long vetted_stream_ = 0;  // CUDA's IDs, which unlike handles are never reused.
  int vetted_device_ = -1;
  unsigned long long last_stream_ = 0;
  unsigned long long vetted_capture_ = 0;  // 0: none.
  unsigned long long last_capture_ = 0;
  std::optional<Event> captured_;  // After the last captured call.

  std::mutex shared_mutex_;
  std::optional<int> shared_device_;  // None once retired.

  std::optional<Attachment> attachment_;
};

}  // namespace tutti::cuda
