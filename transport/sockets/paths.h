#pragma once

// Chooses the paths by which a TCP connection may reach a peer, and learns which of them work.

#include <mutex>
#include <optional>
#include <set>

#include "core/log.h"
#include "transport/sockets/connector.h"
#include "transport/sockets/interfaces.h"

namespace tutti {

// The addresses at which a rank listens. Ranks exchange them at the rendezvous.
struct Endpoint {
  Address local;                                 // Its Unix socket.
  std::vector<std::vector<Address>> interfaces;  // TCP, by interface, the best first.
  std::vector<std::string> names{};              // Of those interfaces.
  uint32_t nics = 1;                             // The first so many share the traffic.

  template <class Archive>
  void fields(Archive& archive) {
    archive(local, interfaces, names, nics);
  }
};

// One rank's paths to all others. Thread-safe.
class Paths {
 public:
  Paths(Interfaces own, Log log) : own_(std::move(own)), log_(log) {}

  // All paths to `peer`, the best first. That one joins the two hosts' NICs number `nic`.
  std::vector<Path> to(const Endpoint& peer, int nic);
  // Remembers which paths failed before the connector's, so that later dials wait less for them.
  void learn_from(const Connector& connector);
  // Warns if `connection`, which `connector` has made, is not on the NICs that were asked for. Each
  // cause is logged once.
  void report(const Connector& connector, const Connection& connection, const Endpoint& peer,
              int rank);
  // Makes an accepted connection send by the NIC at which it was accepted.
  void steer(const Descriptor& accepted) const;
  // As in "the link from eth1 (10.1.0.1) to eth1 (10.1.0.2)".
  std::string describe_link(const Descriptor& socket, const Endpoint& peer) const;
  // The number of the NIC that a connection uses here. Empty if it stays within the host, or its
  // interface is not among those that share the traffic.
  std::optional<int> nic_of(const Descriptor& socket) const;

 private:
  const Interface* owner_of(const Address& address) const;
  bool shares_traffic(const std::string& nic) const;
  std::string advice_for(const Path& path) const;
  std::vector<const Interface*> candidates_for(const Address& remote, size_t nic) const;
  Path steered_path(const Address& remote, const std::vector<const Interface*>& candidates) const;
  std::vector<Path> paths_to_nic(const std::vector<Address>& addresses, size_t own_nic) const;

  const Interfaces own_;
  const Log log_;
  std::mutex mutex_;               // Guards the members below.
  std::set<std::string> failed_;   // Paths that lost their last dial.
  std::set<std::string> reached_;  // IP addresses at which a rank has answered.
  std::set<std::string> warned_;
};

}  // namespace tutti
