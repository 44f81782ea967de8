#pragma once

#include "cuda/p2p/proxy.h"
#include "cuda/stream_op.h"

namespace tutti::cuda {

// Messages in a graph that no kernel can carry. A CopyFifo counts its chunks, and a graph replays
// the same counts. So they go through ProxyFifos of their own, which the ReplayProxy makes new at
// each replay.
class ReplayedMessages {
 public:
  ReplayedMessages(Health& health, P2pEngine& host_p2p) : health_(health), host_p2p_(host_p2p) {}

  // Adds a direction to the exchange that is being captured, and returns the stream's end of it.
  // The stream must `await_reader` after its last send. A device must be current.
  CopyFifoEnd add(int peer, bool sending, uint64_t chunks);
  // Queues the host's part of that exchange, if it has any directions. Their chunks come after it.
  void queue_task(milliseconds timeout, const StreamOp& stream_op);

 private:
  struct ProxiedDirection {
    ProxyFifo* pinned;
    int peer;
    bool sending;
    uint64_t chunks;
  };

  void forward(std::span<const ProxiedDirection> directions, milliseconds timeout) const;

  Health& health_;
  P2pEngine& host_p2p_;
  std::map<std::pair<int, bool>, Pinned<ProxyFifo>> fifos_;  // By peer and direction.
  std::vector<ProxiedDirection> directions_;
};

}  // namespace tutti::cuda
