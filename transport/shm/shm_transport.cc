#include "transport/shm/shm_transport.h"

#include <algorithm>

#include "core/copy.h"
#include "core/error.h"

namespace tutti {
namespace {
// So that the caller's sends go on meanwhile.
constexpr size_t kMaxBytesPerReceive = 128 * kKiB;
}  // namespace

ShmTransport::ShmTransport(ConnectionScope scope, std::vector<bool> on_this_host)
    : scope_(std::move(scope)),
      on_this_host_(std::move(on_this_host)),
      pairs_(on_this_host_.size()) {}

bool ShmTransport::connect_pair(int peer) {
  const bool dials = scope_.dials(peer);
  std::optional<LocalConnection> connection;
  if (dials) {
    Descriptor segment = create_segment(ShmStream::segment_bytes());
    Descriptor socket = scope_.connection_manager->dial_local(scope_.job_ranks[peer],
                                                              scope_.connection_id, segment);
    connection = {std::move(socket), std::move(segment)};
  } else {
    connection =
        scope_.connection_manager->answer_local(scope_.job_ranks[peer], scope_.connection_id);
  }
  if (!connection) return false;
  Pair& pair = pairs_[peer];
  pair.doorbell = std::move(connection->socket);
  pair.memory = Mapping(connection->payload);
  pair.stream.emplace(pair.memory.data(), dials ? 0 : 1);
  return true;
}

void ShmTransport::wake_peer(Pair& pair) {
  if (pair.stream->take_sleeper()) ::send(pair.doorbell.get(), "", 1, MSG_NOSIGNAL);
}

size_t ShmTransport::send(int peer, Bytes head, Bytes body) {
  Pair& pair = pairs_[peer];
  if (!pair.stream && !connect_pair(peer)) return 0;
  if (pair.closed) fail(ErrorCode::peer_lost, "the connection was closed");
  const size_t bytes = pair.stream->write(head, body);
  if (bytes > 0) wake_peer(pair);
  return bytes;
}

size_t ShmTransport::receive(int peer, void* data, size_t size) {
  Pair& pair = pairs_[peer];
  if (!pair.stream && !connect_pair(peer)) return 0;
  size_t total = 0;
  while (total < std::min(size, kMaxBytesPerReceive)) {
    const std::span<const std::byte> unread = pair.stream->peek();
    if (unread.empty()) break;
    const size_t bytes = std::min(unread.size(), size - total);
    copy_bytes(static_cast<std::byte*>(data) + total, unread.data(), bytes);
    consume(peer, bytes);
    total += bytes;
  }
  if (total == 0 && pair.closed) fail(ErrorCode::peer_lost, "the connection was closed");
  return total;
}

void ShmTransport::consume(int peer, size_t bytes) {
  pairs_[peer].stream->consume(bytes);
  wake_peer(pairs_[peer]);
}

Transport::Wakeup ShmTransport::arm(int peer, bool /*sending*/) {
  Pair& pair = pairs_[peer];
  if (pair.stream) {
    char wakeups[64];
    const ssize_t got = recv(pair.doorbell.get(), wakeups, sizeof wakeups, 0);
    pair.closed = got == 0 || (got < 0 && !would_block());
    pair.stream->arm();
  }
  return {pair.doorbell.get(), POLLIN};
}

}  // namespace tutti
