#pragma once

// A connected socket, with or without TLS behind one interface.

#include <memory>
#include <vector>

#include "transport/sockets/socket.h"
#include "transport/sockets/tls.h"

namespace tutti {

// A byte stream between two ranks, in the clear or encrypted. Nothing here blocks.
class Connection {
 public:
  Connection() = default;
  explicit Connection(Descriptor socket) : socket_(std::move(socket)) {}
  // Encrypted. It carries no data until `tls().handshake()` has returned true.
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
  // Continues in the clear, for a job that uses TLS only to authenticate. Both ends must call this
  // straight after the handshake.
  void stop_encrypting() { tls_.reset(); }

  // As in Transport: both return the bytes moved, possibly 0, and throw `peer_lost` on a broken
  // stream.
  size_t send(Transport::Bytes head, Transport::Bytes body);
  size_t receive(void* data, size_t size);
  // Like `receive`, but a small read also buffers the bytes that follow, so a header and its data
  // cost one system call. Do not mix with `receive`, which bypasses the buffer.
  size_t receive_buffered(void* data, size_t size);

 private:
  Descriptor socket_;
  std::unique_ptr<Tls> tls_;
  std::vector<char> buffer_;  // Its unread bytes are [buffer_begin_, buffer_end_).
  size_t buffer_begin_ = 0;
  size_t buffer_end_ = 0;
};

}  // namespace tutti
