#pragma once

// Finds the addresses of a rendezvous server. Its name may appear late or move, as a pod's does.

#include "transport/rendezvous/rendezvous.h"

namespace tutti {

class HostLookup {
 public:
  // Throws `invalid_argument` if `host` cannot be a name or an address.
  HostLookup(std::string host, int port);

  // Asks the resolver, unless it has just done so. Empty if the name has not resolved so far.
  const std::vector<Address>& find(const Countdown& deadline);
  // Repeats `find` until the name resolves. Throws `timeout` at the deadline.
  const std::vector<Address>& await(const BootstrapArgs& bootstrap);

  // Whether the host is loopback by intent, and not a name that this host happens to map to it.
  bool means_loopback() const;
  std::string describe() const;

 private:
  std::string host_;
  int port_;
  std::vector<Address> addresses_;
  std::string failure_ = "the resolver did not answer";
  Deadline next_query_{};
};

}  // namespace tutti
