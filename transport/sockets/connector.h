#pragma once

#include <list>
#include <optional>

#include "core/error.h"
#include "transport/sockets/connection.h"
#include "transport/sockets/socket.h"

namespace tutti {

// A call to somebody with several addresses, any of which may be dead or somebody else's. They are
// tried in order, a later one joining in while an earlier one is slow. The first to prove the key
// wins. Nothing here blocks.
class Connector {
 public:
  // A dial that nobody answers is repeated for as long as `patience`. The first `proven` addresses
  // have led to the callee's host before, so a refusal from one of them is final.
  Connector(std::vector<Address> addresses, const Key& key, std::string identity,
            milliseconds patience = {}, size_t proven = 0)
      : addresses_(std::move(addresses)),
        key_(key),
        identity_(std::move(identity)),
        patience_(patience),
        proven_(proven) {}

  // Empty until the handshake is done. On giving up, throws with each address's reason: `mismatch`
  // if one refused the handshake, else `peer_lost`.
  Connection advance();
  // The addresses before the winner.
  std::span<const Address> losers() const { return std::span(addresses_).first(winner_); }
  const Address& winner() const { return addresses_[winner_]; }
  // After a failure: whether a host answered that the callee is not there.
  bool was_refused() const { return refusals_ > 0; }

  void add_interests(std::vector<pollfd>& interests) const;
  // Sleeps until `advance` may have news, for at most `time`.
  void sleep(milliseconds time) const;

 private:
  struct Attempt {
    Connection connection;
    size_t address;
    Deadline since;
    bool is_connecting() const { return connection.tls().wants_to_write(); }
  };

  bool should_try_another() const;
  Connection advance_attempts();
  void note_failure(size_t address, const Error& error);
  void give_up_or_start_over();

  std::vector<Address> addresses_;
  Key key_;
  std::string identity_;
  milliseconds patience_;
  size_t proven_;
  RunningClock clock_;
  std::optional<Deadline> start_over_at_;
  size_t tried_ = 0;
  size_t winner_ = 0;
  std::list<Attempt> attempts_;
  ErrorCode failure_ = ErrorCode::peer_lost;
  size_t refusals_ = 0;
  bool is_gone_ = false;
  std::string reasons_;
};

}  // namespace tutti
