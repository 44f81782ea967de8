#pragma once

// Blocking reads and writes for the clients of a launcher's server: PMI and torchrun's store.

#include <string>

#include "transport/rendezvous/rendezvous.h"
#include "transport/sockets/connection.h"

namespace tutti {

// Each call throws `timeout` at its deadline, and `system` if the connection breaks.
class BlockingClient {
 public:
  // `server` is the server's name in error messages.
  BlockingClient(Descriptor socket, std::string server)
      : connection_(std::move(socket)), server_(std::move(server)) {}

  void write(std::string_view bytes, const Countdown& deadline);
  std::string read(size_t bytes, const Countdown& deadline);
  // Reads up to a newline, and returns the line without it. Reads nothing beyond the newline.
  std::string read_line(size_t limit, const Countdown& deadline);
  // Throws "<server> sent <what>", for a reply that breaks the protocol or reports an error.
  [[noreturn]] void reject(std::string_view what) const;

 private:
  template <class Transfer>
  size_t transfer_some(short event, const Countdown& deadline, Transfer transfer);

  Connection connection_;
  std::string server_;
};

}  // namespace tutti
