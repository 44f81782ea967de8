#pragma once

// The TCP transport for point-to-point messages.

#include "transport/tcp/tcp_transport.h"

namespace tutti {

// TCP with a connection for each direction, for streams that a rank may leave unread when it exits.
// A socket that is closed with unread bytes, or receives more afterwards, resets its connection and
// drops the bytes that it has yet to send. A socket that only sends is safe from that.
class OneWayTcp final : public RemoteTransport {
 public:
  OneWayTcp(const ConnectionScope& scope, int nic)
      : scope_(scope),
        to_higher_({scope.connection_manager, scope.connection_id.with(0), scope.job_ranks}, nic),
        to_lower_({scope.connection_manager, scope.connection_id.with(1), scope.job_ranks}, nic) {}

  bool reaches(int /*peer*/) const override { return true; }
  size_t send(int peer, Bytes head, Bytes body) override {
    return try_connect(peer) ? direction(peer, true).send(peer, head, body) : 0;
  }
  size_t receive(int peer, void* data, size_t size) override {
    return try_connect(peer) ? direction(peer, false).receive(peer, data, size) : 0;
  }
  Wakeup arm(int peer, bool sending) override {
    return direction(peer, sending).arm(peer, sending);
  }
  bool has_stream(int peer) override { return direction(peer, false).has_stream(peer); }

 private:
  TcpTransport& direction(int peer, bool sending) {
    return scope_.dials(peer) == sending ? to_higher_ : to_lower_;
  }
  // Makes both connections before either is used. Only the lower rank dials, and it may make no
  // later call in which to dial the second.
  bool try_connect(int peer) {
    const bool has_first = to_higher_.try_connect(peer);
    return to_lower_.try_connect(peer) && has_first;
  }

  ConnectionScope scope_;
  TcpTransport to_higher_;  // Carries bytes from the lower rank of a pair to the higher.
  TcpTransport to_lower_;
};

}  // namespace tutti
