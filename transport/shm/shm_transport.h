#pragma once

// The shared memory transport within a host.

#include <optional>
#include <vector>

#include <tutti/transport.h>

#include "transport/shm/segment.h"
#include "transport/shm/shm_stream.h"
#include "transport/sockets/connection_manager.h"

namespace tutti {

// Each pair has a ShmStream, made on first use. The Unix socket that passed its segment stays open
// as a doorbell: a byte on it wakes a sleeping peer, and its end shows that the peer is gone.
class ShmTransport final : public Transport {
 public:
  // `on_this_host` has an entry for each rank.
  ShmTransport(ConnectionScope scope, std::vector<bool> on_this_host);

  bool reaches(int peer) const override { return on_this_host_[peer]; }
  size_t send(int peer, Bytes head, Bytes body) override;
  size_t receive(int peer, void* data, size_t size) override;
  Wakeup arm(int peer, bool sending) override;

  // For messages that move whole or not at all, once the pair is set up.
  bool is_open(int peer) const { return pairs_[peer].stream && !pairs_[peer].closed; }
  bool has_room(int peer, size_t bytes) { return pairs_[peer].stream->has_room(bytes); }
  std::span<const std::byte> peek(int peer) { return pairs_[peer].stream->peek(); }
  void consume(int peer, size_t bytes);

 private:
  struct Pair {
    Descriptor doorbell;
    Mapping memory;
    std::optional<ShmStream> stream;
    bool closed = false;
  };
  // Sets the pair up. False until the lower rank has passed the segment.
  bool connect_pair(int peer);
  static void wake_peer(Pair& pair);

  ConnectionScope scope_;
  std::vector<bool> on_this_host_;
  std::vector<Pair> pairs_;
};

}  // namespace tutti
