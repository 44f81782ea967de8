#pragma once

// The TCP transport between hosts.

#include <map>
#include <string>
#include <vector>

#include <tutti/transport.h>

#include "transport/remote_transport.h"
#include "transport/sockets/connection_manager.h"
#include "transport/sockets/keepalive.h"

namespace tutti {

// One connection per peer over one NIC, made when first needed. A connection that has been silent
// for TUTTI_SILENCE throws `peer_lost`, naming its link. Only `arm` looks for that, so a transfer
// that does not have to sleep pays nothing.
class TcpTransport final : public RemoteTransport {
 public:
  TcpTransport(ConnectionScope scope, int nic)
      : scope_(std::move(scope)), nic_(nic), streams_(scope_.job_ranks.size()) {}

  bool reaches(int /*peer*/) const override { return true; }
  size_t send(int peer, Bytes head, Bytes body) override;
  size_t receive(int peer, void* data, size_t size) override;
  Wakeup arm(int peer, bool sending) override;
  bool has_stream(int peer) override {
    return streams_[peer].connection || scope_.has_incoming(peer);
  }
  // Advances the connection to `peer` without blocking, and returns whether it is ready.
  bool try_connect(int peer);

 private:
  struct Stream {
    Connection connection;
    std::string link;  // Described at connect: a broken socket no longer knows its peer.
    SilenceWatch watch;
  };

  template <class Io>
  size_t transfer(int peer, Io io);
  [[noreturn]] void fail_link(const Stream& stream, const BrokenStream& cause) const;

  ConnectionScope scope_;
  int nic_;
  std::vector<Stream> streams_;
  std::map<int, PendingConnection> pending_;
};

}  // namespace tutti
