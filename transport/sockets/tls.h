#pragma once

// Authenticates a TCP connection, and can encrypt it, with OpenSSL and no certificates.

#include <sys/types.h>

#include <memory>
#include <string>
#include <string_view>

#include <tutti/transport.h>

#include "transport/sockets/key.h"

struct ssl_st;

namespace tutti {

// TLS 1.3 with a pre-shared key, on a socket that it borrows. Nothing here blocks. A broken stream
// throws `peer_lost`, and a handshake that either end refuses throws `mismatch`.
class Tls {
 public:
  static constexpr size_t kMaxIdentity = 64;
  // Each end renews its sending key after this much. RFC 8446 allows AES-GCM about 390 GB.
  static constexpr size_t kBytesPerKey = size_t{1} << 30;

  // The client passes a PSK `identity`, which the handshake authenticates. The server passes an
  // empty one, and reads the client's from `identity()`.
  Tls(int socket, const Key& key, std::string identity, size_t bytes_per_key = kBytesPerKey);
  Tls(const Tls&) = delete;
  Tls& operator=(const Tls&) = delete;

  // Advances the handshake, and returns true once both ends have proven the key. Reads no byte
  // beyond the handshake, so the stream can continue in the clear.
  bool handshake();
  // On the server: whether the client's first message was made with the key.
  bool has_seen_key() const;
  // Whether the last operation stopped because the socket could not be written.
  bool wants_to_write() const;
  const std::string& identity() const { return identity_; }

  // As in Transport.
  size_t send(Transport::Bytes head, Transport::Bytes body);
  size_t receive(void* data, size_t size);

 private:
  struct Callbacks;
  void throw_unless_would_block(int result) const;
  ssize_t write_to_socket(std::string_view bytes);
  void renew_key();

  int socket_;
  Key key_;
  std::string identity_;
  size_t bytes_per_key_;
  size_t sent_with_key_ = 0;
  bool is_established_ = false;
  bool is_renewing_ = false;
  std::string key_update_;  // What is left to send of the record that announces a new key.
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> ssl_;
};

}  // namespace tutti
