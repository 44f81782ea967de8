#include "transport/sockets/key.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#include "core/error.h"
#include "transport/sockets/openssl_use.h"

namespace tutti {

Key Key::random() {
  const OpenSslUse use;
  Key key;
  if (RAND_bytes(key.bytes.data(), sizeof key.bytes) != 1)
    fail(ErrorCode::system, "OpenSSL has no random numbers");
  return key;
}

Key Key::derive(std::string_view purpose) const {
  const OpenSslUse use;
  Key key;
  if (HMAC(EVP_sha256(), bytes.data(), sizeof bytes,
           reinterpret_cast<const unsigned char*>(purpose.data()), purpose.size(), key.bytes.data(),
           nullptr) == nullptr) {
    fail(ErrorCode::system, "OpenSSL cannot compute HMAC-SHA256");
  }
  return key;
}

bool Key::operator==(const Key& other) const {
  return CRYPTO_memcmp(bytes.data(), other.bytes.data(), sizeof bytes) == 0;
}

}  // namespace tutti
