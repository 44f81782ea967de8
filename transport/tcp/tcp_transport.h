#pragma once

// The TCP transport between hosts.

#include <map>
#include <vector>

#include <tutti/transport.h>

#include "transport/remote_transport.h"
#include "transport/sockets/connection_manager.h"

namespace tutti {

// One connection per peer over one NIC, made when first needed.
class TcpTransport final : public RemoteTransport {
 public:
  TcpTransport(ConnectionScope scope, int nic)
      : scope_(std::move(scope)), nic_(nic), connections_(scope_.job_ranks.size()) {}

  bool reaches(int /*peer*/) const override { return true; }
  size_t send(int peer, Bytes head, Bytes body) override;
  size_t receive(int peer, void* data, size_t size) override;
  Wakeup arm(int peer, bool sending) override;
  bool has_stream(int peer) override { return connections_[peer] || scope_.has_incoming(peer); }
  // Advances the connection to `peer` without blocking, and returns whether it is ready.
  bool try_connect(int peer);

 private:
  ConnectionScope scope_;
  int nic_;
  std::vector<Connection> connections_;
  std::map<int, PendingConnection> pending_;
};

}  // namespace tutti
