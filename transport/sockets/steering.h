#pragma once

// Makes each of several NICs in one subnet carry its own connections.
//
// Linux routes by destination, so it sends all of a subnet's packets by one NIC. By default it also
// answers ARP for every address on every NIC, so packets may arrive at any of them. A socket that
// is bound to a device misses those that arrive at another, so binding alone is no cure.

#include "transport/sockets/interfaces.h"

namespace tutti {

// Picks the way for `nic`, one of `all` the interfaces of this host.
Steering choose_steering(const Interface& nic, const std::vector<Interface>& all);

// What a host needs so that the choice is not `Steering::none`.
inline constexpr std::string_view kSteeringAdvice =
    "NICs that share a subnet need IPv6 link-local addresses, or a routing rule for each source "
    "address, or the sysctls arp_ignore=1, arp_announce=2 and rp_filter=2";

// Makes a connection that was accepted at an address of `nic` send by that NIC.
void steer_accepted(const Descriptor& socket, const Interface& nic);

}  // namespace tutti
