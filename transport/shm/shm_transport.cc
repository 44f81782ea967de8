#include "transport/shm/shm_transport.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "core/error.h"
#include "core/types.h"

namespace tutti {
namespace {
// Large, because a write is slow while the reader's cache still holds the line, as it does when a
// small ring wraps around.
constexpr size_t kRingBytes = 1 * kMiB;
// Bounds one send or receive, so that the reader can start while the writer continues.
constexpr size_t kMaxShmBytesPerCall = 128 * kKiB;
// About as many lines as a core can fetch at once.
constexpr size_t kPrefetchBytes = 1 * kKiB;
}  // namespace

struct ShmTransport::Ring {
  alignas(128) std::atomic<uint64_t> written;  // Publishes the bytes before it.
  alignas(128) std::atomic<uint64_t> read;     // Frees the bytes before it.
  // Set by a reader that is about to sleep, for data in this ring or for room in the other.
  alignas(128) std::atomic<bool> reader_sleeps;
  alignas(128) std::byte data[kRingBytes];

  void prefetch(uint64_t position, size_t bytes) const {
    for (size_t at = 0; at < bytes; at += kCacheLine)
      __builtin_prefetch(data + (position + at) % kRingBytes);
  }

  // Calls `copy(address in the ring, bytes done, bytes)` once, or twice where the ring wraps.
  template <class Copy>
  void for_each_range(uint64_t position, size_t bytes, Copy copy) {
    const size_t start = position % kRingBytes;
    const size_t first = std::min(bytes, kRingBytes - start);
    if (first > 0) copy(data + start, 0, first);
    if (first < bytes) copy(data, first, bytes - first);
  }
};

ShmTransport::ShmTransport(ConnectionScope scope, std::vector<bool> on_this_host)
    : scope_(std::move(scope)),
      on_this_host_(std::move(on_this_host)),
      pairs_(on_this_host_.size()) {}

ShmTransport::Pair* ShmTransport::connected_pair(int peer) {
  Pair& pair = pairs_[peer];
  if (pair.out != nullptr) return &pair;
  const bool dials = scope_.dials(peer);
  std::optional<LocalConnection> connection;
  if (dials) {
    Descriptor segment = create_segment(2 * sizeof(Ring));
    Descriptor socket = scope_.connection_manager->dial_local(scope_.job_ranks[peer],
                                                              scope_.connection_id, segment);
    connection = {std::move(socket), std::move(segment)};
  } else {
    connection =
        scope_.connection_manager->answer_local(scope_.job_ranks[peer], scope_.connection_id);
  }
  if (!connection) return nullptr;
  pair.doorbell = std::move(connection->socket);
  pair.memory = Mapping(connection->payload);
  pair.out = pair.memory.as<Ring>() + (dials ? 0 : 1);
  pair.in = pair.memory.as<Ring>() + (dials ? 1 : 0);
  return &pair;
}

// No fence orders this load after the store of our counter, so a wake-up can be missed. That is
// rare and costs one bounded sleep, whereas a fence would slow every message.
void ShmTransport::wake_peer(const Pair& pair) {
  std::atomic<bool>& sleeps = pair.out->reader_sleeps;
  if (sleeps.load(std::memory_order_relaxed) && sleeps.exchange(false)) {
    ::send(pair.doorbell.get(), "", 1, MSG_NOSIGNAL);
  }
}

size_t ShmTransport::send(int peer, Bytes head, Bytes body) {
  Pair* pair = connected_pair(peer);
  if (pair == nullptr) return 0;
  if (pair->closed) fail(ErrorCode::peer_lost, "the connection was closed");
  const size_t wanted = std::min(head.size + body.size, kMaxShmBytesPerCall);
  if (pair->sent + wanted > pair->peer_received + kRingBytes) {
    pair->peer_received = pair->out->read.load(std::memory_order_acquire);
  }
  const size_t total = std::min(wanted, pair->peer_received + kRingBytes - pair->sent);
  if (total == 0) return 0;

  size_t left = total;
  for (const Bytes& source : {head, body}) {
    const size_t bytes = std::min(left, source.size);
    pair->out->for_each_range(pair->sent, bytes, [&](std::byte* ring, size_t done, size_t size) {
      std::memcpy(ring, static_cast<const std::byte*>(source.data) + done, size);
    });
    pair->sent += bytes;
    left -= bytes;
  }
  pair->out->written.store(pair->sent, std::memory_order_release);
  wake_peer(*pair);
  return total;
}

size_t ShmTransport::receive(int peer, void* data, size_t size) {
  Pair* pair = connected_pair(peer);
  if (pair == nullptr) return 0;
  if (pair->peer_sent == pair->received) {
    pair->peer_sent = pair->in->written.load(std::memory_order_acquire);
    // A message's header and its payload would otherwise miss the cache one after the other.
    pair->in->prefetch(pair->received, std::min(pair->peer_sent - pair->received, kPrefetchBytes));
  }
  const size_t bytes = std::min({size, kMaxShmBytesPerCall, pair->peer_sent - pair->received});
  if (bytes == 0 && pair->closed) fail(ErrorCode::peer_lost, "the connection was closed");
  if (bytes == 0) return 0;

  pair->in->for_each_range(pair->received, bytes,
                           [&](const std::byte* ring, size_t done, size_t length) {
                             std::memcpy(static_cast<std::byte*>(data) + done, ring, length);
                           });
  pair->received += bytes;
  pair->in->read.store(pair->received, std::memory_order_release);
  wake_peer(*pair);
  return bytes;
}

Transport::Wakeup ShmTransport::arm(int peer, bool /*sending*/) {
  Pair& pair = pairs_[peer];
  if (pair.in != nullptr) {
    char wakeups[64];
    const ssize_t got = recv(pair.doorbell.get(), wakeups, sizeof wakeups, 0);
    pair.closed = got == 0 || (got < 0 && !would_block());
    pair.in->reader_sleeps.store(true);
  }
  return {pair.doorbell.get(), POLLIN};
}

}  // namespace tutti
