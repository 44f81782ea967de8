#include "transport/tcp/tcp_transport.h"

#include <cerrno>

#include "transport/sockets/keepalive.h"

namespace tutti {
namespace {

// A check costs a system call, and keepalives are at least a second apart.
constexpr auto kSilenceCheckPeriod = 100ms;

}  // namespace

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
    if (moved == 0 && stream.is_silent) fail_broken_stream(ETIMEDOUT);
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
  if (stream.connection) check_silence(stream);
  return {stream.connection.socket().get(), static_cast<short>(sending ? POLLOUT : POLLIN)};
}

// It takes two checks, since the answer to the latest probe may be on its way.
void TcpTransport::check_silence(Stream& stream) const {
  const milliseconds silence = scope_.connection_manager->silence();
  const Deadline now = Clock::now();
  if (silence == 0ms || now < stream.next_check) return;
  stream.next_check = now + kSilenceCheckPeriod;
  const milliseconds unanswered = time_unanswered(stream.connection.socket());
  stream.is_silent |= stream.was_unanswered && unanswered >= silence_limit(silence);
  stream.was_unanswered = unanswered > 0ms;
}

void TcpTransport::fail_link(const Stream& stream, const BrokenStream& cause) const {
  if (!is_silence(cause.number))
    fail(ErrorCode::peer_lost, "{}, on {}", message_of(cause), stream.link);
  fail(ErrorCode::peer_lost, "{} has been silent for {} (TUTTI_SILENCE)", stream.link,
       describe(scope_.connection_manager->silence()));
}

}  // namespace tutti
