#pragma once

#include <vector>

#include <tutti/transport.h>

#include "transport/shm/segment.h"
#include "transport/sockets/connection_manager.h"

namespace tutti {

// A ring in shared memory for each direction of a pair, made when first needed. The Unix socket
// that passed the memory stays as a doorbell, and shows when the peer is gone.
class ShmTransport final : public Transport {
 public:
  // `on_this_host` has an entry for each rank.
  ShmTransport(ConnectionScope scope, std::vector<bool> on_this_host);

  bool reaches(int peer) const override { return on_this_host_[peer]; }
  size_t send(int peer, Bytes head, Bytes body) override;
  size_t receive(int peer, void* data, size_t size) override;
  Wakeup arm(int peer, bool sending) override;

 private:
  struct Ring;
  struct Pair {
    Descriptor doorbell;
    Mapping memory;
    Ring* out = nullptr;
    Ring* in = nullptr;
    // Our own counters, and the peer's as last read: the shared lines are touched only for news.
    uint64_t sent = 0;
    uint64_t peer_received = 0;
    uint64_t received = 0;
    uint64_t peer_sent = 0;
    bool closed = false;
  };
  Pair* linked(int peer);
  static void wake_peer(const Pair& pair);

  ConnectionScope scope_;
  std::vector<bool> on_this_host_;
  std::vector<Pair> pairs_;
};

}  // namespace tutti
