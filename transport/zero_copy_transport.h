#pragma once

// Posted sends and receives, which a transport may offer beside its streams. They work on the
// caller's memory until they complete or are cancelled.

#include <cstdint>

#include <tutti/transport.h>

namespace tutti {

// One posted operation. A send matches only the receive with the same `key` from that peer.
struct Piece {
  bool is_send;
  uint64_t key;
  Transport::Bytes bytes;  // A receive writes to them.
  bool is_registered;      // Otherwise the transport copies them.
};

// One thread calls it at a time, and no call waits for a peer. `Transport::arm` covers it too.
class ZeroCopyTransport {
 public:
  using Request = uint32_t;

  // Advances the connection, and returns whether it is ready. The next two calls need that.
  virtual bool try_connect(int peer) = 0;
  // Returns whether the NIC can now reach the memory.
  virtual bool register_memory(int peer, Transport::Bytes bytes) = 0;
  virtual Request post(int peer, const Piece& piece) = 0;
  // Makes progress, and returns whether the request is complete, which also frees it. Throws
  // `peer_lost` if it has failed; it then still needs `cancel`.
  virtual bool test(Request request) = 0;
  // Ends all open requests. If there were any, the transport is of no further use. Nothing writes
  // to their memory afterwards, but a peer may still read that of a send.
  virtual void cancel() = 0;

 protected:
  ~ZeroCopyTransport() = default;
};

}  // namespace tutti
