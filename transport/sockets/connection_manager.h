#pragma once

#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "core/hash.h"
#include "core/settings.h"
#include "transport/sockets/acceptor.h"
#include "transport/sockets/connector.h"
#include "transport/sockets/framed_socket.h"
#include "transport/sockets/interfaces.h"

namespace tutti {

// How to reach a rank.
struct Endpoint {
  Address local;
  std::vector<std::vector<Address>> interfaces;  // The best first.

  template <class Archive>
  void fields(Archive& archive) {
    archive(local, interfaces);
  }
};

// What a connection is for. Both ends derive it.
struct ConnectionId {
  static constexpr uint64_t kMonitors = 0;  // In place of a group.

  uint64_t group = kMonitors;
  uint64_t purpose = 0;

  ConnectionId with(uint64_t detail) const { return {group, mix(purpose + 1, detail)}; }
  auto operator<=>(const ConnectionId&) const = default;  // NOLINT(modernize-use-nullptr)
};

// A connection on this host, and the descriptor that its caller sent along.
struct LocalCall {
  Descriptor socket;
  Descriptor payload;
};

// Makes every socket between the ranks of a job, behind one set of listeners per rank. A
// connection is known by who dialled it and by its line, and proves the job's key. Thread-safe,
// once joined.
class ConnectionManager {
 public:
  ConnectionManager();
  ~ConnectionManager();

  void listen_on(const Interfaces& interfaces, PortRange ports);
  const Endpoint& endpoint() const { return own_; }
  // From now on a thread answers calls over TCP, if it listens for any. A dial that nobody answers
  // is repeated for as long as `silence`.
  void join(int rank, const Key& key, std::vector<Endpoint> endpoints, bool encrypt,
            milliseconds silence = {});
  int rank() const { return rank_; }

  // Calls wait to be answered until their group closes here. Those for a group that never opens
  // here are dropped a minute after their callers have hung up.
  void open_group(uint64_t group);
  void close_group(uint64_t group);

  // On this host. Needs no answer from the peer. Throws `peer_lost` if it does not listen.
  Descriptor dial_local(int peer, ConnectionId connection_id, const Descriptor& payload);
  // The same with no payload, and without waiting: empty while the peer's queue is full.
  Descriptor try_dial_local(int peer, ConnectionId connection_id) const;
  // Empty until the peer has dialled.
  std::optional<LocalCall> answer_local(int peer, ConnectionId connection_id);

  // Over TCP, trying the peer's interface number `nic` first. Call `advance` until it connects.
  Connector dial(int peer, ConnectionId connection_id, int nic);
  Connection advance(Connector& dial, int peer);
  Connection answer(int peer, ConnectionId connection_id);
  // Whether the peer's call is here, if only in its handshake.
  bool is_calling(int peer, ConnectionId connection_id);

  // For the monitor, which so keeps the local queue short: whoever has dialled its line, in either
  // way, with their ranks.
  std::vector<std::pair<int, Connection>> answer_monitors();
  // What to sleep on until there may be more.
  void add_interests(std::vector<pollfd>& interests);

 private:
  struct Caller {
    ConnectionId connection_id;
    int64_t rank = 0;
    auto operator<=>(const Caller&) const = default;  // NOLINT(modernize-use-nullptr)
  };
  struct HeldCall {
    Connection connection;
    Descriptor payload;
    Clock::duration since;
  };
  struct Greeting;

  static Caller parse(const std::string& identity);
  Key key_of(int callee) const;
  Key proof(int callee, const Caller& caller) const;
  Descriptor connect_local(int peer, Deadline deadline) const;
  std::string greeting(int peer, ConnectionId connection_id) const;
  void hold(const Caller& caller, Connection connection, Descriptor payload);
  void drop_abandoned_calls();
  void take_local_calls();
  void take_calls(Acceptor& acceptor);

  int rank_ = 0;
  Key key_;
  bool encrypt_ = false;
  milliseconds silence_{};
  Endpoint own_;
  std::vector<Endpoint> endpoints_;
  Descriptor local_listener_;
  std::vector<Descriptor> listeners_;
  Descriptor monitor_called_ = Descriptor::event();

  std::mutex mutex_;
  RunningClock clock_;
  Clock::duration next_drop_{};
  std::list<Descriptor> unidentified_;
  std::map<Caller, HeldCall> on_hold_;
  std::vector<Caller> shaking_hands_;
  std::set<uint64_t> open_groups_;
  std::deque<uint64_t> closed_groups_;   // The latest, whose calls may still be on their way.
  std::map<std::string, bool> reached_;  // Whether each host address that was tried has worked.
  std::optional<Error> trouble_;         // Why the thread cannot take calls at present.

  Descriptor stop_;
  std::thread thread_;
};

// One TCP connection of a pair, in the making. The lower rank dials, and the higher answers.
class PendingConnection {
 public:
  PendingConnection(ConnectionManager& connection_manager, int peer, ConnectionId connection_id,
                    int nic)
      : connection_manager_(connection_manager),
        peer_(peer),
        connection_id_(connection_id),
        nic_(nic) {}

  // Empty until both ends have come. Throws `peer_lost` if the peer cannot be reached.
  Connection advance();

 private:
  ConnectionManager& connection_manager_;
  int peer_;
  ConnectionId connection_id_;
  int nic_;
  std::optional<Connector> dial_;
};

// One group's share of the switchboard: its own lines, and its own numbering of the ranks.
struct ConnectionScope {
  ConnectionManager* connection_manager;
  ConnectionId connection_id;
  std::vector<int> job_ranks;

  PendingConnection link(int peer, int nic) const {
    return {*connection_manager, job_ranks[peer], connection_id, nic};
  }
  bool dials(int peer) const { return connection_manager->rank() < job_ranks[peer]; }
  bool is_calling(int peer) const {
    return connection_manager->is_calling(job_ranks[peer], connection_id);
  }
};

// Whether a rank listens at `local` on this host. Trying it is the only test that holds in
// containers, where host names and mounts say nothing.
bool is_on_this_host(const Address& local);

}  // namespace tutti
