#pragma once

// Picks the transport for each peer.

#include <memory>
#include <vector>

#include <tutti/transport.h>

#include "core/thresholds.h"
#include "transport/remote_transport.h"
#include "transport/shm/shm_transport.h"

namespace tutti {

// One stream to each peer: over the user's own transport if it reaches the peer, otherwise over
// shared memory within this host, and over `remote` between hosts.
class TransportSet {
 public:
  TransportSet(const ConnectionScope& scope, std::vector<bool> on_this_host,
               std::unique_ptr<RemoteTransport> remote)
      : shm_(scope, std::move(on_this_host)), remote_(std::move(remote)) {}

  // Installs the user's transport, from `Config::make_transport`.
  void prefer(std::unique_ptr<Transport> own) { own_ = std::move(own); }
  const Transport* own() const { return own_.get(); }

  Transport& to(int peer) {
    if (own_ && own_->reaches(peer)) return *own_;
    return shm_.reaches(peer) ? static_cast<Transport&>(shm_) : *remote_;
  }

  // Null unless shared memory has begun to carry that peer's stream, and still does.
  ShmTransport* open_shm_to(int peer) { return shm_.is_open(peer) ? &shm_ : nullptr; }

  // Where a message of this size should be posted. Null if it goes in the stream.
  ZeroCopyTransport* zero_copy_to(int peer, size_t bytes) {
    return zero_copy_ != nullptr && bytes >= thresholds.posted_bytes && &to(peer) == remote_.get()
               ? zero_copy_
               : nullptr;
  }
  // For a call that fails. Once this returns, no transport touches its buffers.
  void cancel() {
    if (zero_copy_ != nullptr) zero_copy_->cancel();
  }

  InFlight in_flight_from(int peer) const {
    if (own_ && own_->reaches(peer)) return InFlight::unknown;
    return !shm_.reaches(peer) && remote_->has_stream(peer) ? InFlight::until_end : InFlight::none;
  }

 private:
  ShmTransport shm_;
  std::unique_ptr<RemoteTransport> remote_;
  ZeroCopyTransport* zero_copy_ = remote_->zero_copy();
  std::unique_ptr<Transport> own_;
};

}  // namespace tutti
