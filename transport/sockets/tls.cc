#include "transport/sockets/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <cerrno>
#include <cstring>

#include "core/error.h"
#include "core/types.h"
#include "transport/sockets/openssl_use.h"
#include "transport/sockets/socket.h"

namespace tutti {
namespace {

constexpr size_t kTlsRecordBytes = SSL3_RT_MAX_PLAIN_LENGTH;
// Bounds one send or receive, so that the other direction is not starved.
constexpr size_t kMaxTlsBytesPerCall = 256 * kKiB;
constexpr long kMaxHandshakeMessage = 4 * kKiB;
constexpr int kSecurityLevel = 2;  // OpenSSL's number for at least 112 bits.

const char* last_reason() {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  return reason != nullptr ? reason : "no reason given";
}

// OpenSSL judges a result by the thread's error queue and by errno, so each call clears both first.
void clear_errors() {
  ERR_clear_error();
  errno = 0;
}

void free_unless_exiting(SSL* ssl) try {
  const OpenSslUse use;
  SSL_free(ssl);
} catch (const Error&) {  // NOLINT(bugprone-empty-catch): the process is about to end.
}

template <class T>
T* non_null(T* object) {
  if (object == nullptr) fail(ErrorCode::system, "OpenSSL cannot start TLS: {}", last_reason());
  return object;
}

}  // namespace

struct Tls::Callbacks {
  static Tls& of(SSL* ssl) { return *static_cast<Tls*>(SSL_get_app_data(ssl)); }
  static Tls& of(BIO* bio) { return *static_cast<Tls*>(BIO_get_data(bio)); }

  static unsigned copy_key(SSL* ssl, unsigned char* key) {
    std::memcpy(key, &of(ssl).key_, sizeof(Key));
    return sizeof(Key);
  }
  static unsigned client_psk(SSL* ssl, const char* /*hint*/, char* identity, unsigned capacity,
                             unsigned char* key, unsigned /*key_capacity*/) {
    identity[of(ssl).identity_.copy(identity, capacity - 1)] = '\0';
    return copy_key(ssl, key);
  }
  static unsigned server_psk(SSL* ssl, const char* identity, unsigned char* key,
                             unsigned /*capacity*/) {
    if (std::strlen(identity) > kMaxIdentity) return 0;
    of(ssl).identity_ = identity;
    return copy_key(ssl, key);
  }

  static int set_retry_flags(BIO* bio, ssize_t result, int direction) {
    BIO_clear_retry_flags(bio);
    if (result < 0 && would_block()) BIO_set_flags(bio, BIO_FLAGS_SHOULD_RETRY | direction);
    return static_cast<int>(result);
  }

  // A BIO that sends with MSG_NOSIGNAL. OpenSSL's own socket BIO would raise SIGPIPE.
  static BIO_METHOD* make_method() {
    BIO_METHOD* method =
        non_null(BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "tutti"));
    BIO_meth_set_write(method, [](BIO* bio, const char* data, int size) {
      return set_retry_flags(bio, of(bio).write_to_socket({data, static_cast<size_t>(size)}),
                             BIO_FLAGS_WRITE);
    });
    BIO_meth_set_read(method, [](BIO* bio, char* data, int size) {
      return set_retry_flags(bio, recv(of(bio).socket_, data, size, 0), BIO_FLAGS_READ);
    });
    BIO_meth_set_ctrl(
        method, [](BIO*, int command, long, void*) { return command == BIO_CTRL_FLUSH ? 1L : 0L; });
    return method;
  }

  // A new context has the settings of the system's openssl.cnf, which are meant for the web's
  // certificates and may rule out this protocol. So each one that matters is set again.
  static void set_protocol(SSL_CTX* context) {
    SSL_CTX_clear_options(context, SSL_CTX_get_options(context));
    SSL_CTX_set_security_level(context, kSecurityLevel);
    SSL_CTX_set_verify(context, SSL_VERIFY_NONE, nullptr);
    // P-256, unlike X25519, is also there in FIPS mode.
    if (SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
        SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) != 1 ||
        SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") != 1 ||
        SSL_CTX_set1_groups_list(context, "P-256") != 1 ||
        SSL_CTX_set1_sigalgs_list(context, "ECDSA+SHA256") != 1 ||
        SSL_CTX_set_block_padding(context, 0) != 1)
      fail(ErrorCode::system, "OpenSSL lacks TLS 1.3 with AES-128-GCM and P-256: {}",
           last_reason());
  }

  static SSL_CTX* make_context() {
    SSL_CTX* context = non_null(SSL_CTX_new(TLS_method()));
    set_protocol(context);
    SSL_CTX_set_max_cert_list(context, kMaxHandshakeMessage);
    // No session tickets: they would follow the handshake, where the stream may be in the clear.
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_mode(context, SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER | SSL_MODE_RELEASE_BUFFERS);
    SSL_CTX_set_psk_client_callback(context, client_psk);
    SSL_CTX_set_psk_server_callback(context, server_psk);
    return context;
  }
};

Tls::Tls(int socket, const Key& key, std::string identity, size_t bytes_per_key)
    : socket_(socket),
      key_(key),
      identity_(std::move(identity)),
      bytes_per_key_(bytes_per_key),
      ssl_(nullptr, free_unless_exiting) {
  const OpenSslUse use;
  static SSL_CTX* const context = Callbacks::make_context();
  static const BIO_METHOD* const method = Callbacks::make_method();
  ssl_.reset(non_null(SSL_new(context)));
  SSL_set_app_data(ssl_.get(), this);
  BIO* bio = non_null(BIO_new(method));
  BIO_set_data(bio, this);
  BIO_set_init(bio, 1);
  SSL_set_bio(ssl_.get(), bio, bio);
  // No authority is trusted, so a certificate cannot stand in for the key.
  if (!identity_.empty()) SSL_set_verify(ssl_.get(), SSL_VERIFY_PEER, nullptr);
  identity_.empty() ? SSL_set_accept_state(ssl_.get()) : SSL_set_connect_state(ssl_.get());
}

void Tls::throw_unless_would_block(int result) const {
  const int kind = SSL_get_error(ssl_.get(), result);
  if (kind == SSL_ERROR_WANT_READ || kind == SSL_ERROR_WANT_WRITE) return;
  if (kind != SSL_ERROR_SSL) fail_broken_stream(errno);
  const char* reason = last_reason();
  ERR_clear_error();  // The program may use OpenSSL too.
  fail(is_established_ ? ErrorCode::peer_lost : ErrorCode::mismatch, "TLS failed: {}", reason);
}

bool Tls::handshake() {
  const OpenSslUse use;
  clear_errors();
  const int result = SSL_do_handshake(ssl_.get());
  if (result != 1) {
    throw_unless_would_block(result);
    return false;
  }
  if (!has_seen_key()) fail(ErrorCode::mismatch, "the other end did not use the key");
  SSL_set_read_ahead(ssl_.get(), 1);
  is_established_ = true;
  return true;
}

// OpenSSL reports an accepted pre-shared key as a resumed session.
bool Tls::has_seen_key() const { return SSL_session_reused(ssl_.get()) == 1; }
bool Tls::wants_to_write() const { return SSL_want_write(ssl_.get()); }

ssize_t Tls::write_to_socket(std::string_view bytes) {
  if (is_renewing_) {
    key_update_ += bytes;
    return std::ssize(bytes);
  }
  while (!key_update_.empty()) {
    const ssize_t sent = ::send(socket_, key_update_.data(), key_update_.size(), MSG_NOSIGNAL);
    if (sent < 0) return sent;
    key_update_.erase(0, sent);
  }
  return ::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

// The peer is not asked to answer, so a stream that goes one way stays so.
//
// OpenSSL reads nothing until it has written its KeyUpdate, so two ends with full sockets would
// deadlock. The record is therefore kept here, and goes out ahead of the next one.
void Tls::renew_key() {
  is_renewing_ = true;
  const bool is_renewed = SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) == 1 &&
                          SSL_do_handshake(ssl_.get()) == 1;
  is_renewing_ = false;
  if (!is_renewed) fail(ErrorCode::system, "OpenSSL cannot renew a key: {}", last_reason());
  sent_with_key_ = 0;
}

// OpenSSL requires a write that would block to be repeated with the same bytes. Such a record is
// not counted as sent, so the caller offers it again.
size_t Tls::send(Transport::Bytes head, Transport::Bytes body) {
  const OpenSslUse use;
  const size_t total = std::min(head.size + body.size, kMaxTlsBytesPerCall);
  const auto* first = static_cast<const char*>(head.data);
  const auto* second = static_cast<const char*>(body.data);
  // SSL_write takes one buffer, so a record that includes bytes of `head` is assembled here.
  char joined[kTlsRecordBytes];
  size_t sent = 0;
  while (sent < total) {
    const size_t size = std::min(total - sent, kTlsRecordBytes);
    if (sent < head.size) {
      const size_t from_head = std::min(head.size - sent, size);
      std::copy_n(second, size - from_head, std::copy_n(first + sent, from_head, joined));
    }
    clear_errors();
    const int result =
        SSL_write(ssl_.get(), sent < head.size ? joined : second + (sent - head.size),
                  static_cast<int>(size));
    if (result <= 0) {
      throw_unless_would_block(result);
      break;
    }
    sent += size;
    sent_with_key_ += size;
    if (sent_with_key_ >= bytes_per_key_) renew_key();
  }
  return sent;
}

size_t Tls::receive(void* data, size_t size) {
  const OpenSslUse use;
  size_t got = 0;
  while (got < std::min(size, kMaxTlsBytesPerCall)) {
    clear_errors();
    const int result = SSL_read(ssl_.get(), static_cast<char*>(data) + got,
                                static_cast<int>(std::min(size - got, kTlsRecordBytes)));
    if (result > 0) {
      got += result;
      continue;
    }
    if (got == 0) throw_unless_would_block(result);  // Otherwise the next call reports the error.
    break;
  }
  return got;
}

}  // namespace tutti
