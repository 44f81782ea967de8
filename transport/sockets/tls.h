#pragma once

#include <memory>
#include <string>

#include <tutti/transport.h>

#include "transport/sockets/key.h"

struct ssl_st;

namespace tutti {

// TLS 1.3 with a pre-shared key, on a socket that it borrows. Nothing here blocks. A broken stream
// throws `peer_lost`, and a handshake that either end refuses throws `mismatch`.
class Tls {
 public:
  static constexpr size_t kMaxIdentity = 64;

  // The calling end has an `identity`, which the key vouches for. The answering end has none.
  Tls(int socket, const Key& key, std::string identity);
  Tls(const Tls&) = delete;
  Tls& operator=(const Tls&) = delete;

  // True once both ends have proven the key. Reads nothing beyond the handshake.
  bool shake_hands();
  // Whether a caller's first message was made with the key.
  bool has_seen_key() const;
  bool wants_to_write() const;
  const std::string& identity() const { return identity_; }

  // As in Transport.
  size_t send(Transport::Bytes head, Transport::Bytes body);
  size_t receive(void* data, size_t size);

 private:
  struct Callbacks;
  void require_only_a_wait(int result) const;

  int socket_;
  Key key_;
  std::string identity_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> ssl_;
};

}  // namespace tutti
