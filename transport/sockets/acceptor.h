#pragma once

#include <functional>
#include <list>

#include "transport/sockets/connection.h"

namespace tutti {

// Accepts connections, and lets through those that prove a key. Junk is dropped at once, and silent
// callers when they crowd out others. Nothing here blocks.
class Acceptor {
 public:
  Acceptor(std::vector<Descriptor> listeners, const Key& key)
      : listeners_(std::move(listeners)), key_(key) {}

  // Hands over each connection whose handshake is now done.
  void serve(const std::function<void(Connection)>& admit);
  // Adds what to sleep on, for at most kMaxSleep, between calls of `serve`.
  void add_interests(std::vector<pollfd>& interests) const;
  static constexpr milliseconds kMaxSleep = 500ms;
  // Of the callers that have shown the key, but have yet to finish their handshake.
  std::vector<std::string> pending_identities() const;
  // How many callers failed the handshake.
  int refused() const { return refused_; }

 private:
  struct Caller {
    Connection connection;
    Deadline since;
  };
  bool is_full() const;

  std::vector<Descriptor> listeners_;
  Key key_;
  std::list<Caller> callers_;  // The oldest first.
  int refused_ = 0;
};

}  // namespace tutti
