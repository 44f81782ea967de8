#pragma once

#include "collective/p2p/p2p_engine.h"
#include "cuda/p2p/copy_fifo.h"

namespace tutti::cuda {

// Stands in for a peer whose device memory cannot be mapped. It is the receiver of the FIFO that
// this rank's stream sends into, and the sender of the one that it receives from, and moves the
// chunks between the ranks as host messages.
class Proxy {
 public:
  // Pins the slots, so a device must be current.
  Proxy(P2pEngine& host_p2p, int peer, CopyFifo& out, CopyFifo& in,
        const std::atomic<milliseconds>& timeout)
      : host_p2p_(host_p2p), peer_(peer), out_(out), in_(in), timeout_(timeout) {}
  // Waits for the open host messages, which use the slots even if the communicator has failed.
  ~Proxy();

  // For this rank's stream.
  CopyFifoEnd send_end() const { return {&out_, {slots_->out[0].data, slots_->out[1].data}}; }
  CopyFifoEnd receive_end() const { return {&in_, {slots_->in[0].data, slots_->in[1].data}}; }

  // For the proxy thread. Never blocks. Returns whether a chunk has moved.
  bool progress();
  // Whether the stream has filled a slot that is not yet sent.
  bool has_pending_send() const {
    return CopyFifo::chunk_of(read(out_.headers[(sent_ + 1) % 2].flags[1])) > sent_;
  }

 private:
  // The host message of one chunk.
  struct Slot {
    alignas(64) CopyFifo::SlotHeader header;
    alignas(64) std::byte data[CopyFifo::kSlotBytes];
  };
  struct Slots {
    Slot out[2];
    Slot in[2];
  };

  Work start(bool sending, Slot& slot, size_t bytes);

  P2pEngine& host_p2p_;
  int peer_;
  CopyFifo& out_;
  CopyFifo& in_;
  const std::atomic<milliseconds>& timeout_;
  Pinned<Slots> slots_;
  uint64_t sent_ = 0;  // Chunks.
  uint64_t received_ = 0;
  std::optional<Work> sending_;
  std::optional<Work> receiving_;
};

}  // namespace tutti::cuda
