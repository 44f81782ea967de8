#pragma once

#include <list>

#include <tutti/error.h>

#include "transport/sockets/connection.h"

namespace tutti {

// A call to somebody with several addresses, any of which may be dead or somebody else's. They are
// tried in order, a later one joining in while an earlier one is slow. The first to prove the key
// wins. Nothing here blocks.
class Dial {
 public:
  Dial(std::vector<Address> addresses, const Key& key, std::string identity)
      : addresses_(std::move(addresses)), key_(key), identity_(std::move(identity)) {}

  // Empty until the handshake is done. Once every address has failed, throws with their reasons:
  // `mismatch` if one refused the handshake, else `peer_lost`.
  Connection advance();
  // The addresses before the winner.
  std::span<const Address> losers() const { return std::span(addresses_).first(winner_); }
  // After a failure: whether every address answered, and so nobody is there any more.
  bool was_refused() const { return refused_; }
  // Sleeps until `advance` may have news, for at most `time`.
  void sleep(milliseconds time) const;

 private:
  struct Attempt {
    Connection connection;
    size_t address;
    Deadline since;
  };
  bool should_try_another() const;
  void note_failure(size_t address, const Error& error);

  std::vector<Address> addresses_;
  Key key_;
  std::string identity_;
  size_t tried_ = 0;
  size_t winner_ = 0;
  std::list<Attempt> attempts_;
  ErrorCode failure_ = ErrorCode::peer_lost;
  bool refused_ = true;
  std::string reasons_;
};

}  // namespace tutti
