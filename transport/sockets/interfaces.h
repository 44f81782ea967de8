#pragma once

// Lists this host's network interfaces, and chooses those that carry TCP traffic.

#include <optional>
#include <string>
#include <vector>

#include "transport/sockets/socket.h"

namespace tutti {

inline constexpr size_t kMaxNics = 8;
inline constexpr size_t kMaxAddresses = 32;  // The most that one rank listens at.

// An address of this host, and the addresses that are on its link.
struct Subnet {
  Address own;
  Address netmask;

  bool contains(const Address& address) const;
};

// What makes a connection use one NIC in both directions. See steering.h.
enum class Steering : uint8_t {
  routes,      // The NIC is alone in its subnet, or rules route by the source address.
  device,      // SO_BINDTODEVICE at both ends.
  link_local,  // IPv6 link-local addresses, which belong to one NIC whatever the host's settings.
  none,
};

struct Interface {
  std::string name;
  std::vector<Address> addresses;  // IPv4 first.
  // Link speed in Mbit/s. 0 if unknown; -1 for a bridge, a tunnel or a link with no carrier.
  int megabits = 0;
  bool is_veth = false;  // Its speed is made up, but in a container it is the way out.
  unsigned index = 0;
  std::vector<Subnet> subnets{};        // One for each address.
  std::optional<Address> link_local{};  // Not among `addresses`.
  Steering steering = Steering::routes;

  bool has_address(const Address& address) const;
  // Null unless `address` is on this interface's link.
  const Subnet* subnet_of(const Address& address) const;
  bool is_loopback() const { return addresses[0].is_loopback(); }
};

// The interfaces on which other hosts may reach this one, the best first.
struct Interfaces {
  std::vector<Interface> all;
  size_t nics = 1;  // The first `nics` of `all` share the traffic. The rest are fallbacks.
};

// The interfaces that are up and have an address.
std::vector<Interface> list_interfaces();

// Picks the `named` interfaces (TUTTI_INTERFACE), or else all but loopback, the fastest first and
// veths after NICs. An unknown name throws `invalid_argument`, with a list of the valid ones.
Interfaces choose_interfaces(std::vector<Interface> all, const std::vector<std::string>& named);

Interfaces loopback_only();

}  // namespace tutti
