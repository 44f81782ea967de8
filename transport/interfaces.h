#pragma once

#include <optional>
#include <string>
#include <vector>

#include "transport/socket.h"

namespace tutti {

// A network card, by one of its addresses.
struct Interface {
  std::string name;
  Address address;
};

// The cards to use between hosts: those `named` by the user, else the one that reached the
// rendezvous, else the first that is up. Throws, listing the real ones, on an unknown name.
std::vector<Interface> choose_interfaces(const std::vector<std::string>& named,
                                         const std::optional<Address>& toward_rendezvous);

Interface loopback_interface();

}  // namespace tutti
