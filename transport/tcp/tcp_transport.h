#pragma once

#include <map>
#include <vector>

#include <tutti/transport.h>

#include "transport/remote_transport.h"
#include "transport/sockets/connection_manager.h"

namespace tutti {

// One connection per peer over one card, made when first needed.
class TcpTransport final : public RemoteTransport {
 public:
  TcpTransport(Lines lines, int card)
      : lines_(std::move(lines)), card_(card), connections_(lines_.job_ranks.size()) {}

  bool reaches(int /*peer*/) const override { return true; }
  size_t send(int peer, Bytes head, Bytes body) override;
  size_t receive(int peer, void* data, size_t size) override;
  Wakeup arm(int peer, bool sending) override;
  bool has_stream(int peer) override { return connections_[peer] || lines_.is_calling(peer); }
  // Works on the connection, if it is not there yet.
  bool is_linked(int peer);

 private:
  Lines lines_;
  int card_;
  std::vector<Connection> connections_;
  std::map<int, Link> in_the_making_;
};

}  // namespace tutti
