#include "transport/tcp/tcp_transport.h"

#include <cerrno>

namespace tutti {

bool TcpTransport::try_connect(int peer) {
  Stream& stream = streams_[peer];
  if (stream.connection) return true;
  const auto pending = pending_.try_emplace(peer, scope_.pending_connection(peer, nic_)).first;
  stream.connection = pending->second.advance();
  if (!stream.connection) return false;
  pending_.erase(pending);
  stream.link = scope_.describe_link(peer, stream.connection);
  return true;
}

template <class Io>
size_t TcpTransport::transfer(int peer, Io io) {
  Stream& stream = streams_[peer];
  if (!stream.connection && !try_connect(peer)) return 0;
  try {
    const size_t moved = io(stream.connection);
    if (moved == 0 && stream.watch.is_silent()) fail_broken_stream(ETIMEDOUT);
    return moved;
  } catch (const BrokenStream& cause) {
    if (cause.number == 0) throw;
    fail_link(stream, cause);
  }
}

size_t TcpTransport::send(int peer, Bytes head, Bytes body) {
  return transfer(peer, [&](Connection& connection) { return connection.send(head, body); });
}

size_t TcpTransport::receive(int peer, void* data, size_t size) {
  return transfer(peer,
                  [&](Connection& connection) { return connection.receive_buffered(data, size); });
}

Transport::Wakeup TcpTransport::arm(int peer, bool sending) {
  Stream& stream = streams_[peer];
  if (stream.connection)
    stream.watch.check(stream.connection.socket(), scope_.connection_manager->silence());
  return {stream.connection.socket().get(), static_cast<short>(sending ? POLLOUT : POLLIN)};
}

void TcpTransport::fail_link(const Stream& stream, const BrokenStream& cause) const {
  if (!is_silence(cause.number))
    fail(ErrorCode::peer_lost, "{}, on {}", message_of(cause), stream.link);
  fail_silent_link(stream.link, scope_.connection_manager->silence());
}

}  // namespace tutti
