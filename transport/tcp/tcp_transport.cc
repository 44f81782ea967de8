#include "transport/tcp/tcp_transport.h"

namespace tutti {

bool TcpTransport::try_connect(int peer) {
  if (connections_[peer]) return true;
  const auto pending = pending_.try_emplace(peer, scope_.pending_connection(peer, nic_)).first;
  connections_[peer] = pending->second.advance();
  if (connections_[peer]) pending_.erase(pending);
  return static_cast<bool>(connections_[peer]);
}

size_t TcpTransport::send(int peer, Bytes head, Bytes body) {
  return try_connect(peer) ? connections_[peer].send(head, body) : 0;
}

size_t TcpTransport::receive(int peer, void* data, size_t size) {
  return try_connect(peer) ? connections_[peer].receive_buffered(data, size) : 0;
}

Transport::Wakeup TcpTransport::arm(int peer, bool sending) {
  return {connections_[peer].socket().get(), static_cast<short>(sending ? POLLOUT : POLLIN)};
}

}  // namespace tutti
