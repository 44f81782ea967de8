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

namespace tutti {

// Changes whenever ranks of two builds could misread each other.
inline constexpr uint32_t kProtocolVersion = 4;

// Where a rank runs. Ranks with equal numbers share a host or a process.
struct Member {
  int host = 0;  // Each rank's own, where the transport setting says so.
  uint64_t process = 0;
};

// What the groups that stem from one connect share: the members, the listeners and the monitor.
class Job {
 public:
  // Meets the other ranks, and checks that they have the same protocol and settings.
  Job(const Seat& seat, Rendezvous& rendezvous, Settings settings,
      uint32_t protocol = kProtocolVersion);

  int rank() const { return switchboard_.rank(); }
  const Settings& settings() const { return settings_; }
  const std::vector<Member>& members() const { return members_; }
  const Fabric& fabric() const { return fabric_; }
  // The interfaces that share this rank's traffic.
  const std::vector<std::string>& cards() const { return cards_; }
  // The one that a stripe leaves by. The ranks of a host start at different ones.
  int card_of(int stripe) const {
    return cards_.empty() ? 0 : static_cast<int>((seat_ + stripe) % cards_.size());
  }
  // Whether this machine has more ranks than cores for them.
  bool crowded() const { return crowded_; }
  Switchboard& switchboard() { return switchboard_; }
  // Null for a lone rank.
  MonitorThread* monitor() { return monitor_ ? &*monitor_ : nullptr; }
  // Null unless the settings ask for one.
  Trace* trace() { return trace_ ? &*trace_ : nullptr; }

 private:
  std::vector<Contact> open_cards(Rendezvous& rendezvous, bool one_host, Equipment own,
                                  bool all_have_rdma);

  Settings settings_;
  std::vector<Member> members_;
  Fabric fabric_;
  std::vector<std::string> cards_;
  int seat_ = 0;  // Among the ranks of its host.
  bool crowded_ = false;
  std::optional<Trace> trace_;
  Switchboard switchboard_;
  std::optional<MonitorThread> monitor_;
};

}  // namespace tutti
