#pragma once

#include <memory>
#include <vector>

#include "transport/sockets/socket.h"
#include "transport/sockets/tls.h"

namespace tutti {

// A stream between two ranks, in the clear or encrypted. Nothing here blocks.
class Connection {
 public:
  Connection() = default;
  explicit Connection(Descriptor socket) : socket_(std::move(socket)) {}
  // Encrypted, and of no use until `tls().shake_hands()` says so.
  Connection(Descriptor socket, const Key& key, std::string identity)
      : socket_(std::move(socket)),
        tls_(std::make_unique<Tls>(socket_.get(), key, std::move(identity))) {}

  explicit operator bool() const { return static_cast<bool>(socket_); }
  const Descriptor& socket() const { return socket_; }
  Descriptor release() { return std::move(socket_); }
  Tls& tls() const { return *tls_; }
  pollfd handshake_interest() const {
    return {socket_.get(), static_cast<short>(tls_->wants_to_write() ? POLLOUT : POLLIN), 0};
  }
  // Both ends call this, straight after the handshake.
  void stop_encrypting() { tls_.reset(); }

  // As in Transport.
  size_t send(Transport::Bytes head, Transport::Bytes body);
  size_t receive(void* data, size_t size);
  // The same, but a small read fetches what follows too: a header and its data then cost one
  // system call. Do not mix the two.
  size_t receive_buffered(void* data, size_t size);

 private:
  Descriptor socket_;
  std::unique_ptr<Tls> tls_;
  std::vector<char> ahead_;
  size_t ahead_begin_ = 0;
  size_t ahead_end_ = 0;
};

}  // namespace tutti
