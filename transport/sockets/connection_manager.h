#pragma once

// Makes every connection between the ranks of a job: Unix sockets within a host, TCP between hosts.

#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>

#include "core/hash.h"
#include "core/settings.h"
#include "transport/sockets/acceptor.h"
#include "transport/sockets/connector.h"
#include "transport/sockets/framed_socket.h"
#include "transport/sockets/interfaces.h"
#include "transport/sockets/paths.h"

namespace tutti {

// Tells apart the connections between one pair of ranks. Both ends compute the same ID.
struct ConnectionId {
  static constexpr uint64_t kMonitors = 0;  // The `group` of the monitors' connections.

  uint64_t group = kMonitors;  // The communicator.
  uint64_t purpose = 0;        // Which of that communicator's connections.

  // Derives another ID in the same group, such as one for each stripe.
  ConnectionId with(uint64_t detail) const { return {group, mix(purpose + 1, detail)}; }
  auto operator<=>(const ConnectionId&) const = default;  // NOLINT(modernize-use-nullptr)
};

// An accepted Unix socket, and the descriptor that the dialling rank passed over it.
struct LocalConnection {
  Descriptor socket;
  Descriptor payload;
};

// Each rank has one set of listeners, shared by all its communicators. One end dials (connects),
// giving its rank and a ConnectionId, and proves the job's key. The other end keeps the connection
// as "unclaimed" until its owner asks for that rank and ID, so either end may come first.
//
// Ranks here are those of the job. Thread-safe after `join`.
class ConnectionManager {
 public:
  ConnectionManager();
  ~ConnectionManager();

  // Opens the TCP listeners. A job that needs only Unix sockets does not call this.
  void listen_on(const Interfaces& interfaces, PortRange ports);
  const Endpoint& endpoint() const { return own_; }
  // Takes the result of the rendezvous, and starts the accept thread if there are TCP listeners. A
  // dial that gets no response is retried for `silence`, the keepalive timeout.
  void join(int rank, const Key& key, std::vector<Endpoint> endpoints, bool encrypt,
            milliseconds silence = {}, LogLevel log_level = LogLevel::warn);
  int rank() const { return rank_; }
  milliseconds silence() const { return silence_; }

  // An unclaimed connection is kept until its group closes on this rank. If the group never opens
  // here, the connection is dropped once it is a minute old and the peer has closed its end.
  void open_group(uint64_t group);
  void close_group(uint64_t group);

  // Connects to a peer on this host and passes `payload` to it, without waiting for the peer to
  // claim the connection. Throws `peer_lost` if the peer does not listen.
  Descriptor dial_local(int peer, ConnectionId connection_id, const Descriptor& payload);
  // Like `dial_local` with no payload, but never waits: empty while the peer's backlog is full.
  Descriptor try_dial_local(int peer, ConnectionId connection_id) const;
  // Claims the connection from the peer's `dial_local`. Empty until the peer has dialled.
  std::optional<LocalConnection> answer_local(int peer, ConnectionId connection_id);

  // Starts a TCP connection, preferring both ends' NICs number `nic`. Call `advance` until it
  // returns the connection, which has keepalives.
  Connector dial(int peer, ConnectionId connection_id, int nic);
  // Like `dial`, but takes whichever path answers first.
  Connector dial_any(int peer, ConnectionId connection_id);
  Connection advance(Connector& connector, int peer);
  // Claims the connection from the peer's `dial`. Empty until its handshake has finished.
  Connection accept(int peer, ConnectionId connection_id);
  // Whether an unclaimed connection from the peer has arrived, even if still in its handshake.
  bool has_incoming(int peer, ConnectionId connection_id);

  // Names the interfaces and addresses at both ends of a TCP connection with `peer`.
  std::string describe_link(int peer, const Connection& connection) const {
    return paths_->describe_link(connection.socket(), endpoints_[peer]);
  }
  // As in Paths.
  std::optional<int> nic_of(const Connection& connection) const {
    return paths_->nic_of(connection.socket());
  }

  // Claims all connections from other ranks' monitors, Unix and TCP, each with its rank. Also
  // accepts every waiting Unix socket, so the monitor's regular calls keep that backlog short.
  std::vector<std::pair<int, Connection>> answer_monitors();
  // Adds the descriptors to poll between calls of `answer_monitors`.
  void add_interests(std::vector<pollfd>& interests);

 private:
  // Who dialled a connection, and what for.
  struct Origin {
    ConnectionId connection_id;
    int64_t rank = 0;
    auto operator<=>(const Origin&) const = default;  // NOLINT(modernize-use-nullptr)
  };
  struct Unclaimed {
    Connection connection;
    Descriptor payload;
    Clock::duration since;
  };
  struct Hello;

  static Origin parse_identity(const std::string& identity);
  Connector make_connector(std::vector<Path> paths, int peer, ConnectionId connection_id) const;
  Key key_of(int target) const;
  Key proof(int target, const Origin& origin) const;
  Descriptor connect_local(int peer, Deadline deadline) const;
  std::string make_hello(int peer, ConnectionId connection_id) const;
  // These three need `mutex_` held.
  void add_unclaimed(const Origin& origin, Connection connection, Descriptor payload);
  void drop_abandoned();
  void accept_local_sockets();

  void accept_loop(Acceptor& acceptor);

  int rank_ = 0;
  Key key_;
  bool encrypt_ = false;
  milliseconds silence_{};
  Endpoint own_;
  Interfaces interfaces_;
  std::unique_ptr<Paths> paths_;
  std::vector<Endpoint> endpoints_;
  Descriptor local_listener_;
  std::vector<Descriptor> listeners_;
  Descriptor monitor_event_ = Descriptor::event();  // Set when a monitor's connection arrives.

  std::mutex mutex_;  // Guards the members down to `accept_error_`.
  RunningClock clock_;
  Clock::duration next_drop_{};
  std::list<Descriptor> awaiting_hello_;  // Accepted Unix sockets whose origin is not yet known.
  std::map<Origin, Unclaimed> unclaimed_;
  std::vector<Origin> handshaking_;
  std::set<uint64_t> open_groups_;
  std::deque<uint64_t> closed_groups_;  // The most recent, to reject their late connections.
  std::optional<Error> accept_error_;   // Why the accept thread's last pass failed.

  Descriptor stop_;
  std::thread thread_;
};

// A TCP connection being made, on either end: the lower rank dials, and the higher accepts.
class PendingConnection {
 public:
  PendingConnection(ConnectionManager& connection_manager, int peer, ConnectionId connection_id,
                    int nic)
      : connection_manager_(connection_manager),
        peer_(peer),
        connection_id_(connection_id),
        nic_(nic) {}

  // Empty until the handshake has finished. Throws `peer_lost` if the peer cannot be reached.
  Connection advance();

 private:
  ConnectionManager& connection_manager_;
  int peer_;
  ConnectionId connection_id_;
  int nic_;
  std::optional<Connector> connector_;
};

// A transport's view of the ConnectionManager: one connection ID, and peers numbered as in the
// communicator.
struct ConnectionScope {
  ConnectionManager* connection_manager;
  ConnectionId connection_id;
  std::vector<int> job_ranks;  // Indexed by rank in the communicator.

  PendingConnection pending_connection(int peer, int nic) const {
    return {*connection_manager, job_ranks[peer], connection_id, nic};
  }
  std::string describe_link(int peer, const Connection& connection) const {
    return connection_manager->describe_link(job_ranks[peer], connection);
  }
  bool dials(int peer) const { return connection_manager->rank() < job_ranks[peer]; }
  bool has_incoming(int peer) const {
    return connection_manager->has_incoming(job_ranks[peer], connection_id);
  }
};

// Whether a rank listens at `local` on this host. It tries to connect, the only test that holds in
// containers, where host names and mounts prove nothing.
bool is_on_this_host(const Address& local);

}  // namespace tutti
