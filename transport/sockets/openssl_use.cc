#include "transport/sockets/openssl_use.h"

#include <openssl/crypto.h>
#include <openssl/ssl.h>
#include <pthread.h>

#include <atomic>
#include <thread>

#include "core/error.h"

namespace tutti {
namespace {

std::atomic<int> users{0};            // How many guards exist.
std::atomic<bool> cleaned_up{false};  // Set once OpenSSL's exit handler has begun.

[[gnu::constructor(101)]] void disable_exit_handler() {
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
}

void await_users() {
  cleaned_up = true;
  while (users > 0) std::this_thread::yield();
}

}  // namespace

OpenSslUse::OpenSslUse() {
  // Exit handlers run in reverse order. Registering ours after libssl's makes ours run first.
  [[maybe_unused]] static const bool installed =
      OPENSSL_init_ssl(0, nullptr) == 1 && OPENSSL_atexit(await_users) == 1 &&
      pthread_atfork(nullptr, nullptr, [] { users = 0; }) == 0;
  ++users;
  if (!cleaned_up) return;
  --users;
  fail(ErrorCode::system, "the process is exiting, and OpenSSL has shut down");
}

OpenSslUse::~OpenSslUse() { --users; }

}  // namespace tutti
