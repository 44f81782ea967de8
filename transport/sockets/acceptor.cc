#include "transport/sockets/acceptor.h"

#include <algorithm>

#include <tutti/error.h>

namespace tutti {
namespace {
constexpr size_t kMaxHandshakes = 256;
// How long a client has to show the key before it may be dropped to make room.
constexpr auto kMinHandshakeTime = 2s;
}  // namespace

bool Acceptor::is_full() const { return incoming_.size() >= kMaxHandshakes; }

void Acceptor::serve(const std::function<void(Connection)>& on_accepted) {
  // A client that has shown the key is never dropped: it is a rank, perhaps a suspended one.
  if (is_full()) {
    incoming_.remove_if([&](const Incoming& incoming) {
      return !incoming.connection.tls().has_seen_key() &&
             Clock::now() > incoming.accepted_at + kMinHandshakeTime;
    });
  }
  for (const Descriptor& listener : listeners_) {
    while (!is_full()) {
      Descriptor socket = accept_from(listener);
      if (!socket) break;
      incoming_.push_back({Connection(std::move(socket), key_, {}), Clock::now()});
    }
  }
  incoming_.remove_if([&](Incoming& incoming) {
    try {
      if (!incoming.connection.tls().handshake()) return false;
    } catch (const Error& error) {
      refused_ += error.code() == ErrorCode::mismatch ? 1 : 0;
      return true;
    }
    on_accepted(std::move(incoming.connection));
    return true;
  });
}

std::vector<std::string> Acceptor::pending_identities() const {
  std::vector<std::string> identities;
  for (const Incoming& incoming : incoming_) {
    if (incoming.connection.tls().has_seen_key())
      identities.push_back(incoming.connection.tls().identity());
  }
  return identities;
}

void Acceptor::add_interests(std::vector<pollfd>& interests) const {
  for (const Descriptor& listener : listeners_) {
    if (!is_full()) interests.push_back({listener.get(), POLLIN, 0});
  }
  for (const Incoming& incoming : incoming_)
    interests.push_back(incoming.connection.handshake_interest());
}

}  // namespace tutti
