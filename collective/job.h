#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "collective/health/monitor_thread.h"
#include "collective/trace.h"
#include "core/settings.h"
#include "transport/net_config.h"
#include "transport/rendezvous/rendezvous.h"
#include "transport/ucx/ucx_transport.h"

namespace tutti {

// Changes whenever ranks of two builds could misread each other.
inline constexpr uint32_t kProtocolVersion = 5;

// Where a rank runs. Ranks with equal numbers share a host or a process.
struct Member {
  int host = 0;  // Differs for every rank if `Settings::keeps_ranks_apart()`.
  uint64_t process = 0;
};

// What the communicators that stem from one connect share: the members, the listeners and the
// monitor.
class Job {
 public:
  // Finds the other ranks, and checks that they have the same protocol and settings.
  Job(const BootstrapArgs& bootstrap, Rendezvous& rendezvous, Settings settings,
      uint32_t protocol = kProtocolVersion);

  int rank() const { return connection_manager_.rank(); }
  const Settings& settings() const { return settings_; }
  const std::vector<Member>& members() const { return members_; }
  const NetConfig& net_config() const { return net_config_; }
  // Has rails only if `net_config().ucx`.
  const UcxConfig& ucx_config() const { return ucx_config_; }
  // The interfaces that share this rank's TCP traffic.
  const std::vector<std::string>& nics() const { return nics_; }
  // The index of the NIC that a stripe sends on: in `nics`, or with UCX among its rails. The
  // ranks of a host start at different NICs.
  int nic_of(int stripe) const {
    const size_t count = net_config_.ucx ? ucx_config_.rails.size() : nics_.size();
    return count == 0 ? 0 : static_cast<int>((local_rank_ + stripe) % count);
  }
  // Whether the rank has less than a core to itself.
  bool oversubscribed() const { return oversubscribed_; }
  ConnectionManager& connection_manager() { return connection_manager_; }
  // Null in a job of one rank.
  MonitorThread* monitor() { return monitor_ ? &*monitor_ : nullptr; }
  // Null unless the settings ask for a trace.
  Trace* trace() { return trace_ ? &*trace_ : nullptr; }

 private:
  std::vector<NetCapabilities> open_nics(Rendezvous& rendezvous, bool one_host, NetCapabilities own,
                                         bool all_have_rdma, std::vector<Endpoint>& endpoints);
  void choose_network(Rendezvous& rendezvous, std::vector<NetCapabilities> ranks);

  Settings settings_;
  std::vector<Member> members_;
  NetConfig net_config_;
  UcxConfig ucx_config_;
  std::vector<std::string> nics_;
  int local_rank_ = 0;  // Among the ranks of its host.
  bool oversubscribed_ = false;
  std::optional<Trace> trace_;
  ConnectionManager connection_manager_;
  std::optional<MonitorThread> monitor_;
};

}  // namespace tutti
