#pragma once

// The client side of making a TCP connection: connect(2), then the TLS handshake.

#include <list>
#include <optional>

#include "core/error.h"
#include "transport/sockets/connection.h"
#include "transport/sockets/socket.h"

namespace tutti {

// Connects to a server with several addresses, any of which may be dead or lead to another host.
// The addresses are tried in order, and the next attempt starts early if those before it are slow,
// as in Happy Eyeballs. The first attempt to finish its handshake wins. Only `sleep` blocks.
class Connector {
 public:
  // Rounds over the addresses are repeated for `retry_time`, unless every address refuses. The
  // first `proven` addresses have reached the server's host before, so one refusal there is final.
  Connector(std::vector<Address> addresses, const Key& key, std::string identity,
            milliseconds retry_time = {}, size_t proven = 0)
      : addresses_(std::move(addresses)),
        key_(key),
        identity_(std::move(identity)),
        retry_time_(retry_time),
        proven_(proven) {}

  // Empty until the handshake is done. On giving up, throws with each address's reason: `mismatch`
  // if one refused the handshake, else `peer_lost`.
  Connection advance();
  // After success: the addresses ahead of the one that connected, which failed or were slower.
  std::span<const Address> failed_addresses() const {
    return std::span(addresses_).first(connected_index_);
  }
  const Address& connected_address() const { return addresses_[connected_index_]; }
  // After failure: whether some address refused the connection or the key, as opposed to silence.
  bool was_refused() const { return refusals_ > 0; }

  // Adds the descriptors to poll between calls of `advance`.
  void add_interests(std::vector<pollfd>& interests) const;
  // Sleeps until `advance` may make progress, for at most `time`.
  void sleep(milliseconds time) const;

 private:
  struct Attempt {
    Connection connection;
    size_t address;  // An index into `addresses_`.
    Deadline since;
    // TLS cannot write its first message until TCP has connected.
    bool is_connecting() const { return connection.tls().wants_to_write(); }
  };

  bool should_try_another() const;
  Connection advance_attempts();
  void record_failure(size_t address, const Error& error);
  void fail_or_retry();

  std::vector<Address> addresses_;
  Key key_;
  std::string identity_;
  milliseconds retry_time_;
  size_t proven_;
  RunningClock clock_;
  std::optional<Deadline> retry_at_;  // Set between two rounds.
  size_t tried_ = 0;                  // Addresses started in this round.
  size_t connected_index_ = 0;
  std::list<Attempt> attempts_;
  ErrorCode failure_ = ErrorCode::peer_lost;
  size_t refusals_ = 0;
  bool peer_is_gone_ = false;
  std::string reasons_;
};

}  // namespace tutti
