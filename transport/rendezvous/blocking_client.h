#pragma once

#include <string>

#include "transport/rendezvous/rendezvous.h"
#include "transport/sockets/connection.h"

namespace tutti {

// Blocking requests to a launcher's server, within the seat's deadline.
class BlockingClient {
 public:
  // `server` names it in errors.
  BlockingClient(Descriptor socket, std::string server)
      : connection_(std::move(socket)), server_(std::move(server)) {}

  void say(std::string_view bytes, const Countdown& deadline);
  std::string hear(size_t bytes, const Countdown& deadline);
  // Up to a newline, which is dropped. Reads nothing beyond it.
  std::string hear_line(size_t limit, const Countdown& deadline);
  [[noreturn]] void reject(std::string_view what) const;

 private:
  template <class Move>
  size_t persist(short event, const Countdown& deadline, Move move);

  Connection connection_;
  std::string server_;
};

}  // namespace tutti
