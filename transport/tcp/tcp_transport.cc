#include "transport/tcp/tcp_transport.h"

namespace tutti {

bool TcpTransport::is_linked(int peer) {
  if (connections_[peer]) return true;
  const auto link = in_the_making_.try_emplace(peer, scope_.link(peer, nic_)).first;
  connections_[peer] = link->second.advance();
  if (connections_[peer]) in_the_making_.erase(link);
  return static_cast<bool>(connections_[peer]);
}

size_t TcpTransport::send(int peer, Bytes head, Bytes body) {
  return is_linked(peer) ? connections_[peer].send(head, body) : 0;
}

size_t TcpTransport::receive(int peer, void* data, size_t size) {
  return is_linked(peer) ? connections_[peer].receive_buffered(data, size) : 0;
}

Transport::Wakeup TcpTransport::arm(int peer, bool sending) {
  return {connections_[peer].socket().get(), static_cast<short>(sending ? POLLOUT : POLLIN)};
}

}  // namespace tutti
