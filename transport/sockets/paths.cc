#include "transport/sockets/paths.h"

#include <net/if.h>

#include <algorithm>

#include "transport/sockets/routing.h"
#include "transport/sockets/steering.h"

namespace tutti {
namespace {

// TCP and ARP both repeat a lost packet after a second, so one loss does not cost a path its turn.
constexpr PathTimeouts kOutlastsALoss{1500ms, 2s};
// A path that has failed keeps its place, and so is used again once it recovers. It only gets time
// for a round trip.
constexpr PathTimeouts kAfterFailure{20ms, 250ms};

std::string key_of_path(const Path& path) {
  return fmt::format("{} {} {}", path.own_nic, path.source.address ? "bound" : "any",
                     path.remote.host());
}

std::string name_of_interface(unsigned index) {
  char name[IF_NAMESIZE] = "";
  if_indextoname(index, name);
  return name;
}

std::string describe_end(const std::string& nic, const Address& address) {
  const std::string host = address.with_scope(0).host();
  return nic.empty() ? host : fmt::format("{} ({})", nic, host);
}

std::string name_of_peer_nic(const Endpoint& peer, const Address& address) {
  for (size_t nic = 0; nic < std::min(peer.interfaces.size(), peer.names.size()); ++nic) {
    for (const Address& one : peer.interfaces[nic]) {
      if (one.ip() == address.ip()) return peer.names[nic];
    }
  }
  return {};
}

}  // namespace

const Interface* Paths::owner_of(const Address& address) const {
  for (const Interface& nic : own_.all) {
    if (address.is_link_local() ? address.scope() == nic.index : nic.has_address(address))
      return &nic;
  }
  return nullptr;
}

bool Paths::shares_traffic(const std::string& nic) const {
  const auto nics = std::span(own_.all).first(own_.nics);
  return std::any_of(nics.begin(), nics.end(),
                     [&](const Interface& one) { return one.name == nic; });
}

// The NICs that might send to `remote`: those in its subnet first, and otherwise from `nic` on.
std::vector<const Interface*> Paths::candidates_for(const Address& remote, size_t nic) const {
  std::vector<const Interface*> candidates;
  for (size_t i = 0; i < own_.all.size(); ++i)
    candidates.push_back(&own_.all[i < own_.nics ? (nic + i) % own_.nics : i]);
  std::stable_partition(candidates.begin(), candidates.end(),
                        [&](const Interface* one) { return one->subnet_of(remote) != nullptr; });
  return candidates;
}

// A path by the first candidate that can be made to send to `remote`, or else by the usual route.
// It binds only where that changes the NIC, since a route may prefer another source address.
Path Paths::steered_path(const Address& remote,
                         const std::vector<const Interface*>& candidates) const {
  const unsigned usual = egress_to(remote).interface;
  for (const Interface* nic : candidates) {
    if (nic->index == usual) return {remote, {}, nic->name};
    const Subnet* subnet = nic->subnet_of(remote);
    if (subnet != nullptr && nic->steering == Steering::device && remote.family() == AF_INET)
      return {remote, {subnet->own, nic->name}, nic->name};
    for (const Address& source : subnet != nullptr ? std::vector{subnet->own} : nic->addresses) {
      if (source.family() == remote.family() && egress_to(remote, source).interface == nic->index)
        return {remote, {source}, nic->name};
    }
  }
  return {remote, {}, name_of_interface(usual)};
}

// The paths to one interface of a peer on another host.
std::vector<Path> Paths::paths_to_nic(const std::vector<Address>& addresses, size_t own_nic) const {
  std::vector<Path> paths;
  std::vector<Path> unbound;
  for (const Address& remote : addresses) {
    // A local address, such as docker0's, leads to this host and not to the peer.
    if (remote.is_link_local() || egress_to(remote).is_local) continue;
    const std::vector<const Interface*> candidates = candidates_for(remote, own_nic);
    const Interface& best = *candidates[0];
    const bool is_on_link = best.subnet_of(remote) != nullptr;
    if (paths.empty() && addresses[0].is_link_local() && is_on_link && best.link_local)
      paths.push_back({addresses[0].with_scope(best.index), {}, best.name});

    const auto note_detour = [&](Path path) {
      const bool is_wanted = is_on_link ? path.own_nic == best.name : shares_traffic(path.own_nic);
      if (!is_wanted && !path.own_nic.empty()) path.bypassed_nic = best.name;
      return path;
    };
    paths.push_back(note_detour(steered_path(remote, candidates)));
    // The network may drop what has another source than usual.
    if (paths.back().source.address) unbound.push_back(note_detour(steered_path(remote, {})));
  }
  paths.insert(paths.end(), unbound.begin(), unbound.end());
  return paths;
}

std::vector<Path> Paths::to(const Endpoint& peer, int nic) {
  const size_t count = peer.interfaces.size();
  const size_t shared = std::min<size_t>(std::max(peer.nics, 1U), count);
  std::vector<Path> paths;
  std::set<std::string> listed;
  // The second pass pairs each of the peer's NICs with another of this host's, should one be dead.
  for (size_t shift = 0; shift < std::min<size_t>(own_.nics, 2); ++shift) {
    for (size_t i = 0; i < count; ++i) {
      const size_t peer_nic = i < shared ? (nic + i) % shared : i;
      for (Path& path : paths_to_nic(peer.interfaces[peer_nic], nic + i + shift)) {
        if (listed.insert(key_of_path(path)).second) paths.push_back(std::move(path));
      }
    }
  }
  // All the peer's addresses are this host's own.
  for (size_t i = 0; i < count && listed.empty(); ++i) {
    for (const Address& remote : peer.interfaces[i]) {
      if (!remote.is_link_local()) paths.push_back({remote});
    }
  }
  const std::lock_guard lock(mutex_);
  for (Path& path : paths) {
    path.timeouts = failed_.contains(key_of_path(path)) ? kAfterFailure : kOutlastsALoss;
    path.is_proven = reached_.contains(path.remote.host());
  }
  return paths;
}

void Paths::learn_from(const Connector& connector) {
  const std::lock_guard lock(mutex_);
  for (const Path& path : connector.failed_paths()) {
    // A path that was given no time has not failed.
    if (path.timeouts.connect > 0ms) failed_.insert(key_of_path(path));
  }
  failed_.erase(key_of_path(connector.connected_path()));
  reached_.insert(connector.connected_path().remote.host());
}

void Paths::report(const Connector& connector, const Connection& connection, const Endpoint& peer,
                   int rank) {
  const Path& taken = connector.connected_path();
  const Path& best = connector.failed_paths().empty() ? taken : connector.failed_paths()[0];
  const std::string best_peer_nic = name_of_peer_nic(peer, best.remote);
  const std::lock_guard lock(mutex_);
  if (taken.own_nic != best.own_nic || name_of_peer_nic(peer, taken.remote) != best_peer_nic) {
    if (!warned_.insert(best.own_nic + " " + best_peer_nic).second) return;
    log_(LogLevel::warn, "cannot reach rank {} at {}{}: {}; falling back to {}{}", rank,
         describe_end(best_peer_nic, best.remote),
         best.own_nic.empty() ? "" : " from " + best.own_nic, connector.why_failed(0),
         describe_link(connection.socket(), peer), advice_for(best));
  } else if (!taken.bypassed_nic.empty() && warned_.insert(taken.own_nic).second) {
    log_(LogLevel::warn, "this host's routes send to rank {} by {}, not by {}{}", rank,
         taken.own_nic, taken.bypassed_nic, advice_for(taken));
  }
}

// The end of a warning about `path`, if a shared subnet has kept it off its NIC.
std::string Paths::advice_for(const Path& path) const {
  const bool shares_subnet =
      std::any_of(own_.all.begin(), own_.all.end(), [&](const Interface& nic) {
        return nic.name == path.bypassed_nic && nic.steering != Steering::routes;
      });
  return shares_subnet ? fmt::format("; {}", kSteeringAdvice) : "";
}

void Paths::steer(const Descriptor& accepted) const {
  if (const Interface* nic = owner_of(Address::of(accepted))) steer_accepted(accepted, *nic);
}

std::string Paths::describe_link(const Descriptor& socket, const Endpoint& peer) const {
  const Address own = Address::of(socket);
  const Address remote = Address::of_peer(socket);
  const Interface* nic = owner_of(own);
  return fmt::format("the link from {} to {}", describe_end(nic != nullptr ? nic->name : "", own),
                     describe_end(name_of_peer_nic(peer, remote), remote));
}

std::optional<int> Paths::nic_of(const Descriptor& socket) const {
  const Address own = Address::of(socket);
  const Interface* nic = owner_of(own);
  if (nic == nullptr || !shares_traffic(nic->name) || own.ip() == Address::of_peer(socket).ip())
    return std::nullopt;
  return static_cast<int>(nic - own_.all.data());
}

}  // namespace tutti
