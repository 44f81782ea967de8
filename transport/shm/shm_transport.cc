#include "transport/shm/shm_transport.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "core/error.h"
#include "core/types.h"

namespace tutti {
namespace {
// Writing is slow while the reader still has the lines in its cache, as it has in a small ring.
constexpr size_t kCapacity = 1 * kMiB;
// The most that one call moves, so that the reader starts while the writer goes on.
constexpr size_t kBurst = 128 * kKiB;
}  // namespace

struct ShmTransport::Ring {
  alignas(128) std::atomic<uint64_t> written;    // Publishes the bytes before it.
  alignas(128) std::atomic<uint64_t> read;       // Frees the bytes before it.
  alignas(128) std::atomic<bool> reader_sleeps;  // For room in the other ring, too.
  alignas(128) std::byte data[kCapacity];

  // Calls `copy(place in the ring, bytes done, bytes)` once, or twice where the ring wraps.
  template <class Copy>
  void at(uint64_t position, size_t bytes, Copy copy) {
    const size_t start = position % kCapacity;
    const size_t first = std::min(bytes, kCapacity - start);
    if (first > 0) copy(data + start, 0, first);
    if (first < bytes) copy(data, first, bytes - first);
  }
};

ShmTransport::ShmTransport(ConnectionScope scope, std::vector<bool> on_this_host)
    : scope_(std::move(scope)),
      on_this_host_(std::move(on_this_host)),
      pairs_(on_this_host_.size()) {}

ShmTransport::Pair* ShmTransport::linked(int peer) {
  Pair& pair = pairs_[peer];
  if (pair.out != nullptr) return &pair;
  const bool dials = scope_.dials(peer);
  std::optional<LocalCall> call;
  if (dials) {
    Descriptor segment = create_segment(2 * sizeof(Ring));
    Descriptor socket = scope_.connection_manager->dial_local(scope_.job_ranks[peer],
                                                              scope_.connection_id, segment);
    call = {std::move(socket), std::move(segment)};
  } else {
    call = scope_.connection_manager->answer_local(scope_.job_ranks[peer], scope_.connection_id);
  }
  if (!call) return nullptr;
  pair.doorbell = std::move(call->socket);
  pair.memory = Mapping(call->payload);
  pair.out = pair.memory.as<Ring>() + (dials ? 0 : 1);
  pair.in = pair.memory.as<Ring>() + (dials ? 1 : 0);
  return &pair;
}

// No fence orders this load after our counter's store. A ring missed that way is rare, and costs
// one bounded sleep; a fence would cost every message.
void ShmTransport::wake_peer(const Pair& pair) {
  std::atomic<bool>& sleeps = pair.out->reader_sleeps;
  if (sleeps.load(std::memory_order_relaxed) && sleeps.exchange(false)) {
    ::send(pair.doorbell.get(), "", 1, MSG_NOSIGNAL);
  }
}

size_t ShmTransport::send(int peer, Bytes head, Bytes body) {
  Pair* pair = linked(peer);
  if (pair == nullptr) return 0;
  if (pair->closed) fail(ErrorCode::peer_lost, "the connection was closed");
  const size_t wanted = std::min(head.size + body.size, kBurst);
  if (pair->sent + wanted > pair->peer_received + kCapacity) {
    pair->peer_received = pair->out->read.load(std::memory_order_acquire);
  }
  const size_t total = std::min(wanted, pair->peer_received + kCapacity - pair->sent);
  if (total == 0) return 0;

  size_t left = total;
  for (const Bytes& part : {head, body}) {
    const size_t bytes = std::min(left, part.size);
    pair->out->at(pair->sent, bytes, [&](std::byte* ring, size_t done, size_t size) {
      std::memcpy(ring, static_cast<const std::byte*>(part.data) + done, size);
    });
    pair->sent += bytes;
    left -= bytes;
  }
  pair->out->written.store(pair->sent, std::memory_order_release);
  wake_peer(*pair);
  return total;
}

size_t ShmTransport::receive(int peer, void* data, size_t size) {
  Pair* pair = linked(peer);
  if (pair == nullptr) return 0;
  if (pair->peer_sent == pair->received)
    pair->peer_sent = pair->in->written.load(std::memory_order_acquire);
  const size_t bytes = std::min({size, kBurst, pair->peer_sent - pair->received});
  if (bytes == 0 && pair->closed) fail(ErrorCode::peer_lost, "the connection was closed");
  if (bytes == 0) return 0;

  pair->in->at(pair->received, bytes, [&](const std::byte* ring, size_t done, size_t part) {
    std::memcpy(static_cast<std::byte*>(data) + done, ring, part);
  });
  pair->received += bytes;
  pair->in->read.store(pair->received, std::memory_order_release);
  wake_peer(*pair);
  return bytes;
}

Transport::Wakeup ShmTransport::arm(int peer, bool /*sending*/) {
  Pair& pair = pairs_[peer];
  if (pair.in != nullptr) {
    char rings[64];
    const ssize_t got = recv(pair.doorbell.get(), rings, sizeof rings, 0);
    pair.closed = got == 0 || (got < 0 && !would_block());
    pair.in->reader_sleeps.store(true);
  }
  return {pair.doorbell.get(), POLLIN};
}

}  // namespace tutti
