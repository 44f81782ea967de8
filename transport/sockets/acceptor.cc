#include "transport/sockets/acceptor.h"

#include <algorithm>

#include <tutti/error.h>

namespace tutti {
namespace {
constexpr size_t kMaxCallers = 256;
constexpr auto kMinTimeout = 2s;
}  // namespace

bool Acceptor::is_full() const { return callers_.size() >= kMaxCallers; }

void Acceptor::serve(const std::function<void(Connection)>& admit) {
  // A caller that has shown the key stays: it may only be stopped.
  if (is_full()) {
    callers_.remove_if([&](const Caller& caller) {
      return !caller.connection.tls().has_seen_key() && Clock::now() > caller.since + kMinTimeout;
    });
  }
  for (const Descriptor& listener : listeners_) {
    while (!is_full()) {
      Descriptor socket = accept_from(listener);
      if (!socket) break;
      callers_.push_back({Connection(std::move(socket), key_, {}), Clock::now()});
    }
  }
  callers_.remove_if([&](Caller& caller) {
    try {
      if (!caller.connection.tls().shake_hands()) return false;
    } catch (const Error& error) {
      refused_ += error.code() == ErrorCode::mismatch ? 1 : 0;
      return true;
    }
    admit(std::move(caller.connection));
    return true;
  });
}

std::vector<std::string> Acceptor::pending_identities() const {
  std::vector<std::string> identities;
  for (const Caller& caller : callers_) {
    if (caller.connection.tls().has_seen_key())
      identities.push_back(caller.connection.tls().identity());
  }
  return identities;
}

void Acceptor::add_interests(std::vector<pollfd>& interests) const {
  for (const Descriptor& listener : listeners_) {
    if (!is_full()) interests.push_back({listener.get(), POLLIN, 0});
  }
  for (const Caller& caller : callers_) interests.push_back(caller.connection.handshake_interest());
}

}  // namespace tutti
