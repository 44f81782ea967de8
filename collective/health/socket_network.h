#pragma once

// The monitors' links as sockets: Unix sockets within a host, and TCP between hosts.
//
// Monitors send no heartbeats of their own, since those could not tell a stopped process from a
// lost host. TCP's keepalives can: the kernel answers them even for a stopped process.
//
// A silent link may be one dead NIC. So halfway to `silence` (the keepalive timeout, TUTTI_SILENCE)
// its rank is dialled again by every path, and a new link replaces the old. The host is reported as
// unreachable only if no path has reached it by the end.

#include <map>

#include "collective/health/job_view.h"
#include "collective/health/monitor_network.h"
#include "transport/sockets/connection_manager.h"
#include "transport/sockets/framed_socket.h"

namespace tutti {

// Not thread-safe.
class SocketNetwork final : public MonitorNetwork {
 public:
  SocketNetwork(ConnectionManager& connection_manager, std::shared_ptr<const JobLayout> layout,
                milliseconds silence)
      : connection_manager_(connection_manager), layout_(std::move(layout)), silence_(silence) {}
  // Gives the last frames a moment to leave.
  ~SocketNetwork();

  void dial(int rank) override;
  void send(LinkId link, std::string_view frame) override;
  void close(LinkId link) override { links_.erase(link); }
  void collect(std::vector<Event>& events) override;

  // The descriptors to poll before the next `collect`. With new dials, the caller must not sleep.
  void add_interests(std::vector<pollfd>& interests) const;
  bool has_new_dials() const { return has_new_dials_; }
  // Why the last `collect` could not make or accept a connection. The next one tries again.
  const std::optional<Error>& connect_error() const { return connect_error_; }

 private:
  struct Link {
    int rank;
    FramedSocket socket;
    std::string name;  // Its interfaces and addresses. Empty within a host.
    bool was_dialled;
    bool is_new = true;
    bool is_silent = false;  // It has started a Failover, and has not answered since.
  };
  // The search for another path to a rank whose link is silent.
  struct Failover {
    Connector connector;
    LinkId link;
    std::string link_name;
    Deadline give_up_at;
  };

  bool is_local(int rank) const {
    return layout_->hosts[rank] == layout_->hosts[connection_manager_.rank()];
  }
  Event add_link(Event::Kind kind, int rank, Connection connection);
  bool advance_dial(int rank, std::optional<Connector>& dial, std::vector<Event>& events);
  void read_links(std::vector<Event>& events);
  void check_keepalives();
  void start_failover(LinkId id, Link& link, milliseconds unanswered);
  bool advance_failover(int rank, Failover& failover, std::vector<Event>& events);
  void reset_dialled_links(int rank, std::vector<Event>& events);

  ConnectionManager& connection_manager_;
  std::shared_ptr<const JobLayout> layout_;
  milliseconds silence_;
  std::map<LinkId, Link> links_;
  std::map<int, std::optional<Connector>> dials_;  // A local one has no state.
  std::map<int, Failover> failovers_;
  LinkId last_link_ = 0;
  bool has_new_dials_ = false;
  std::optional<Error> connect_error_;
  Deadline next_keepalive_check_{};
};

}  // namespace tutti
