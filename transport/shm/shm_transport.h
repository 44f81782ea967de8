#pragma once

// The shared memory transport within a host.

#include <vector>

#include <tutti/transport.h>

#include "transport/shm/segment.h"
#include "transport/sockets/connection_manager.h"

namespace tutti {

// Each pair has a single-producer, single-consumer ring buffer for each direction, made on first
// use. The Unix socket that passed the segment stays open as a doorbell: a byte on it wakes a
// sleeping peer, and its end shows that the peer is gone.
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
    // Byte counts: this rank's own, and cached copies of the peer's. A copy is refreshed only when
    // it shows too little room or no data, which saves cache misses on the shared counters.
    uint64_t sent = 0;
    uint64_t peer_received = 0;
    uint64_t received = 0;
    uint64_t peer_sent = 0;
    bool closed = false;
  };
  // Sets the pair up if need be. Null until the lower rank has passed the segment.
  Pair* connected_pair(int peer);
  static void wake_peer(const Pair& pair);

  ConnectionScope scope_;
  std::vector<bool> on_this_host_;
  std::vector<Pair> pairs_;
};

}  // namespace tutti
