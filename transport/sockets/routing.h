#pragma once

// Asks the kernel which interface a packet would leave by. Nothing is sent on the network.

#include <optional>

#include "transport/sockets/socket.h"

namespace tutti {

struct Egress {
  unsigned interface = 0;  // Its index. 0 for a local address, and where there is no route.
  bool is_local = false;   // The destination is an address of this host.
};

// As `ip route get TO from FROM`, so routing rules count.
Egress egress_to(const Address& to, const std::optional<Address>& from = std::nullopt);

}  // namespace tutti
