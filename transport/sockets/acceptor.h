#pragma once

// The server side of making a TCP connection: accept(2), then the TLS handshake.

#include <functional>
#include <list>

#include "transport/sockets/connection.h"

namespace tutti {

// Accepts connections, and passes on those whose client proves the key. A failed handshake closes
// its connection at once. An idle client is dropped only when too many handshakes are pending.
// Nothing here blocks.
class Acceptor {
 public:
  Acceptor(std::vector<Descriptor> listeners, const Key& key)
      : listeners_(std::move(listeners)), key_(key) {}

  // Accepts new connections and advances all handshakes. Passes each connection whose handshake has
  // finished to `on_accepted`.
  void serve(const std::function<void(Connection)>& on_accepted);
  // Adds the descriptors to poll between calls of `serve`. Poll for at most kMaxSleep, since no
  // descriptor signals that an idle client is due to be dropped.
  void add_interests(std::vector<pollfd>& interests) const;
  static constexpr milliseconds kMaxSleep = 500ms;
  // The TLS identities of the clients that have shown the key but not finished their handshake.
  std::vector<std::string> pending_identities() const;
  // How many handshakes failed in TLS itself, as with a wrong key or another protocol.
  int refused() const { return refused_; }

 private:
  struct Incoming {
    Connection connection;
    Deadline accepted_at;
  };
  bool is_full() const;

  std::vector<Descriptor> listeners_;
  Key key_;
  std::list<Incoming> incoming_;  // Still in their handshakes, the oldest first.
  int refused_ = 0;
};

}  // namespace tutti
