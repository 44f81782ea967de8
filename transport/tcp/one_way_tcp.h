#pragma once

#include "transport/tcp/tcp_transport.h"

namespace tutti {

// TCP with a connection for each direction, for streams that a rank may leave unread. A socket that
// closes with unread bytes, or gets more afterwards, drops what it has yet to send.
class OneWayTcp final : public RemoteTransport {
 public:
  OneWayTcp(const ConnectionScope& scope, int nic)
      : scope_(scope),
        upwards_({scope.connection_manager, scope.connection_id.with(0), scope.job_ranks}, nic),
        downwards_({scope.connection_manager, scope.connection_id.with(1), scope.job_ranks}, nic) {}

  bool reaches(int /*peer*/) const override { return true; }
  size_t send(int peer, Bytes head, Bytes body) override {
    return is_linked(peer) ? way(peer, true).send(peer, head, body) : 0;
  }
  size_t receive(int peer, void* data, size_t size) override {
    return is_linked(peer) ? way(peer, false).receive(peer, data, size) : 0;
  }
  Wakeup arm(int peer, bool sending) override { return way(peer, sending).arm(peer, sending); }
  bool has_stream(int peer) override { return way(peer, false).has_stream(peer); }

 private:
  TcpTransport& way(int peer, bool sending) {
    return scope_.dials(peer) == sending ? upwards_ : downwards_;
  }
  // Both at once, since only the lower rank dials, and it may not come back for the second.
  bool is_linked(int peer) {
    const bool has_first = upwards_.is_linked(peer);
    return downwards_.is_linked(peer) && has_first;
  }

  ConnectionScope scope_;
  TcpTransport upwards_;
  TcpTransport downwards_;
};

}  // namespace tutti
