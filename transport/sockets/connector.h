#pragma once

// The client side of making a TCP connection: connect(2), then the TLS handshake.

#include <list>
#include <optional>

#include "core/error.h"
#include "transport/sockets/connection.h"
#include "transport/sockets/socket.h"

namespace tutti {

// How long a path keeps the paths after it from winning: while TCP connects, and then during the
// handshake.
struct PathTimeouts {
  milliseconds connect = 250ms;
  milliseconds handshake = 2s;
};

// One way to reach a server.
struct Path {
  Address remote;
  Source source{};
  std::string own_nic{};       // The interface that it leaves by, if known.
  std::string bypassed_nic{};  // The one that it should leave by, if the routes pick another.
  PathTimeouts timeouts{};
  bool is_proven = false;  // The address has led to the server's host before.
};

// Connects to a server by one of several paths, any of which may be dead or lead to another host.
// Attempts start in order and overlap, as in Happy Eyeballs. One wins only after those before it
// have failed or used up their timeouts. Only `sleep` blocks.
class Connector {
 public:
  // Rounds over the paths are repeated for `silence`, the keepalive timeout, unless the server
  // refuses.
  Connector(std::vector<Path> paths, const Key& key, std::string identity, milliseconds silence)
      : paths_(std::move(paths)),
        key_(key),
        identity_(std::move(identity)),
        silence_(silence),
        reasons_(paths_.size()) {}
  // One round over `addresses`.
  Connector(const std::vector<Address>& addresses, const Key& key, std::string identity);

  // Empty until the handshake is done. On giving up, throws with each path's reason: `mismatch` if
  // one refused the handshake, else `peer_lost`.
  Connection advance();
  // After success: the paths ahead of the one that connected, which failed or were too slow.
  std::span<const Path> failed_paths() const { return std::span(paths_).first(connected_index_); }
  std::string why_failed(size_t path) const;
  const Path& connected_path() const { return paths_[connected_index_]; }
  // Whether some path has refused the connection or the key, as opposed to silence.
  bool was_refused() const { return refusals_ > 0; }
  // Whether a kernel has taken a connection, and still answers. Its process may be stopped.
  bool has_reached_host() const;

  // Adds the descriptors to poll between calls of `advance`.
  void add_interests(std::vector<pollfd>& interests) const;
  // Sleeps until `advance` may make progress, for at most `time`.
  void sleep(milliseconds time) const;

 private:
  using Time = Clock::duration;  // On `clock_`.
  struct Attempt {
    Connection connection;
    size_t path;  // An index into `paths_`.
    Time started;
    std::optional<Time> connected{};
    std::optional<Time> answered{};  // When the server's reply was first seen, if it had to wait.
    bool has_sent_hello = false;
    bool is_held = false;
  };

  bool should_try_another() const;
  void start_attempt();
  bool must_hold(Attempt& attempt);
  bool advance_attempt(Attempt& attempt);
  Connection advance_attempts();
  void record_failure(size_t path, const Error& error);
  bool is_silent(const Attempt& attempt) const;
  void drop_silent_attempts();
  bool is_server_gone() const;
  void fail_or_retry();

  std::vector<Path> paths_;
  Key key_;
  std::string identity_;
  milliseconds silence_;
  RunningClock clock_;
  Time now_{};
  std::optional<Deadline> retry_at_;  // Set between two rounds.
  size_t tried_ = 0;                  // Paths started in this round.
  size_t connected_index_ = 0;
  std::list<Attempt> attempts_;
  ErrorCode failure_ = ErrorCode::peer_lost;
  size_t refusals_ = 0;
  bool proven_path_refused_ = false;
  std::vector<std::string> reasons_;  // By path. Empty unless it has failed in this round.
};

}  // namespace tutti
