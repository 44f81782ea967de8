#pragma once

#include "collective/p2p/p2p_engine.h"
#include "cuda/p2p/copy_fifo.h"

namespace tutti::cuda {

// A CopyFifo and its slots, in pinned memory, between a rank's stream and its Proxy.
struct ProxyFifo {
  // The host message of one chunk.
  struct Slot {
    alignas(64) CopyFifo::SlotHeader header;
    alignas(64) std::byte data[CopyFifo::kSlotBytes];
  };

  CopyFifo fifo;
  alignas(64) StreamFlag is_reset;  // In a replay: the host has made `fifo` new.
  Slot slots[2];

  CopyFifoEnd stream_end() { return {&fifo, {slots[0].data, slots[1].data}}; }
};

// Stands in for the peer at the other end of a ProxyFifo, and moves the chunks between the ranks as
// host messages.
class Proxy {
 public:
  Proxy(P2pEngine& host_p2p, ProxyFifo& pinned, int peer, bool sending, int tag)
      : host_p2p_(host_p2p), pinned_(pinned), peer_(peer), sending_(sending), tag_(tag) {}
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  ~Proxy() { finish(); }

  // Blocks only if the communicator is about to fail. Returns whether a chunk has moved.
  bool progress(milliseconds timeout);
  // Waits for the open host message, which uses its slot even if the communicator has failed.
  void finish();
  uint64_t moved() const { return moved_; }
  // Whether the stream has filled a slot that is not yet sent.
  bool has_pending_send() const {
    return sending_ &&
           CopyFifo::chunk_of(read(pinned_.fifo.headers[(moved_ + 1) % 2].flags[1])) > moved_;
  }

 private:
  P2pEngine& host_p2p_;
  ProxyFifo& pinned_;
  int peer_;
  bool sending_;
  int tag_;
  uint64_t moved_ = 0;  // Chunks.
  std::optional<Work> message_;
  std::optional<UnblockHold> hold_;  // While a send is open.
};

}  // namespace tutti::cuda
