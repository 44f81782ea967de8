#pragma once

#include <string>
#include <vector>

#include "transport/sockets/socket.h"

namespace tutti {

inline constexpr size_t kMaxNics = 8;
inline constexpr size_t kMaxAddresses = 32;  // Of one rank.

struct Interface {
  std::string name;
  std::vector<Address> addresses;  // IPv4 first.
  int megabits = 0;                // 0: not known. -1: a bridge or a tunnel, whatever it claims.

  bool is_loopback() const { return addresses[0].is_loopback(); }
};

// The interfaces on which other hosts may reach this one, the best first.
struct Interfaces {
  std::vector<Interface> all;
  size_t nics = 1;  // So many at the front share the traffic. The rest are tried if those fail.
};

// Those that are up, and have an address.
std::vector<Interface> list_interfaces();

// Those that are `named`, or else all but loopback, by speed. Throws, listing the real ones, on an
// unknown name.
Interfaces choose_interfaces(std::vector<Interface> all, const std::vector<std::string>& named);

Interfaces loopback_only();

// Whether the kernel lists an InfiniBand or RoCE device.
bool has_rdma_nic();

}  // namespace tutti
