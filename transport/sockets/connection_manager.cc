#include "transport/sockets/connection_manager.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <sstream>
#include <system_error>

#include "core/hash.h"
#include "core/threads.h"
#include "core/wire.h"
#include "transport/sockets/keepalive.h"

namespace tutti {
namespace {

constexpr auto kLocalConnectTimeout = 20s;

constexpr auto kAbandonedLifetime = 1min;
constexpr size_t kClosedGroupsKept = 1024;

}  // namespace

// The first message on a Unix socket. It does the job of the TLS handshake on a TCP connection.
struct ConnectionManager::Hello {
  Origin origin;
  Key proof;
};

ConnectionManager::ConnectionManager()
    : own_{Address::local(random_word()), {}}, local_listener_(listen_at(own_.local)) {}

ConnectionManager::~ConnectionManager() {
  if (!thread_.joinable()) return;
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

void ConnectionManager::listen_on(const Interfaces& interfaces, PortRange ports) {
  interfaces_ = interfaces;
  own_.nics = interfaces.nics;
  for (const Interface& interface : interfaces.all) {
    if (listeners_.size() == kMaxAddresses) break;
    own_.names.push_back(interface.name);
    std::vector<Address>& open = own_.interfaces.emplace_back();
    std::vector<Address> addresses = interface.addresses;
    if (interface.steering == Steering::link_local)
      addresses.insert(addresses.begin(), interface.link_local.value());
    for (const Address& address : addresses) {
      // Limit each interface, so that one with many addresses leaves room for the others.
      if (listeners_.size() == kMaxAddresses || open.size() == kMaxAddresses / kMaxNics) break;
      if (Descriptor listener = listen_within(address, ports))
        open.push_back(Address::of(listeners_.emplace_back(std::move(listener))));
    }
  }
  if (listeners_.empty()) fail(ErrorCode::system, "no network interface has a usable address");
}

void ConnectionManager::join(int rank, const Key& key, std::vector<Endpoint> endpoints,
                             bool encrypt, milliseconds silence, LogLevel log_level) {
  paths_ = std::make_unique<Paths>(interfaces_, Log{log_level, rank});
  silence_ = silence;
  rank_ = rank;
  key_ = key;
  endpoints_ = std::move(endpoints);
  encrypt_ = encrypt;
  if (listeners_.empty()) return;
  stop_ = Descriptor::event();
  const auto acceptor = std::make_shared<Acceptor>(std::move(listeners_), key_of(rank));
  thread_ = start_thread("tutti-acceptor", [this, acceptor] { accept_loop(*acceptor); });
}

// Each rank accepts with its own key, so a dial that reaches the wrong rank fails its handshake.
Key ConnectionManager::key_of(int target) const { return key_.derive(encode(target)); }

Key ConnectionManager::proof(int target, const Origin& origin) const {
  return key_.derive(encode(target, origin));
}

// Reads the TLS identity that `make_connector` writes.
ConnectionManager::Origin ConnectionManager::parse_identity(const std::string& identity) {
  Origin origin;
  std::istringstream(identity) >> origin.rank >> origin.connection_id.group >>
      origin.connection_id.purpose;
  return origin;
}

void ConnectionManager::open_group(uint64_t group) {
  const std::lock_guard lock(mutex_);
  open_groups_.insert(group);
  std::erase(closed_groups_, group);
}

void ConnectionManager::close_group(uint64_t group) {
  const std::lock_guard lock(mutex_);
  open_groups_.erase(group);
  closed_groups_.push_back(group);
  if (closed_groups_.size() > kClosedGroupsKept) closed_groups_.pop_front();
  std::erase_if(unclaimed_,
                [&](const auto& entry) { return entry.first.connection_id.group == group; });
}

void ConnectionManager::add_unclaimed(const Origin& origin, Connection connection,
                                      Descriptor payload) {
  const uint64_t group = origin.connection_id.group;
  if (origin.rank < 0 || origin.rank >= std::ssize(endpoints_)) return;
  if (!open_groups_.contains(group) &&
      std::count(closed_groups_.begin(), closed_groups_.end(), group) > 0)
    return;
  unclaimed_[origin] = {std::move(connection), std::move(payload), clock_.elapsed()};
  if (group == ConnectionId::kMonitors) eventfd_write(monitor_event_.get(), 1);
}

void ConnectionManager::drop_abandoned() {
  const Clock::duration now = clock_.elapsed();
  if (now < next_drop_) return;
  next_drop_ = now + 1s;
  std::erase_if(unclaimed_, [&](const auto& entry) {
    return !open_groups_.contains(entry.first.connection_id.group) &&
           now - entry.second.since > kAbandonedLifetime &&
           poll_for(entry.second.connection.socket(), POLLRDHUP, 0us);
  });
}

Descriptor ConnectionManager::connect_local(int peer, Deadline deadline) const {
  Descriptor socket = connect_to(endpoints_[peer].local, deadline);
  if (socket || errno == EAGAIN) return socket;
  const std::string reason = std::generic_category().message(errno);
  fail(ErrorCode::peer_lost, "cannot reach rank {} of the job on this host: {}", peer, reason);
}

std::string ConnectionManager::make_hello(int peer, ConnectionId connection_id) const {
  return encode(Hello{{connection_id, rank_}, proof(peer, {connection_id, rank_})});
}

Descriptor ConnectionManager::dial_local(int peer, ConnectionId connection_id,
                                         const Descriptor& payload) {
  Descriptor socket = connect_local(peer, Clock::now() + kLocalConnectTimeout);
  if (!socket) fail(ErrorCode::peer_lost, "rank {} of the job takes no connections", peer);
  // The kernel limits a user's descriptors in flight. The receivers' monitors keep draining them,
  // so a retry succeeds.
  for (RunningClock clock;
       !send_with_descriptor(socket, make_hello(peer, connection_id), payload);) {
    if (clock.elapsed() > kLocalConnectTimeout) fail_errno("pass a descriptor to another rank");
    std::this_thread::sleep_for(2ms);
  }
  return socket;
}

Descriptor ConnectionManager::try_dial_local(int peer, ConnectionId connection_id) const {
  Descriptor socket = connect_local(peer, Clock::now());
  if (socket) send_with_descriptor(socket, make_hello(peer, connection_id), {});
  return socket;
}

std::optional<LocalConnection> ConnectionManager::answer_local(int peer,
                                                               ConnectionId connection_id) {
  const std::lock_guard lock(mutex_);
  accept_local_sockets();
  auto entry = unclaimed_.extract({connection_id, peer});
  if (!entry) return std::nullopt;
  if (!entry.mapped().payload) {
    errno = EMFILE;  // The kernel drops a passed descriptor if the receiver is at its limit.
    fail_errno("take a descriptor from another rank");
  }
  return LocalConnection{entry.mapped().connection.release(), std::move(entry.mapped().payload)};
}

// `accept_from` admits only this user's processes. A Hello is sent in one call, and arrives whole.
void ConnectionManager::accept_local_sockets() {
  while (Descriptor socket = accept_from(local_listener_))
    awaiting_hello_.push_back(std::move(socket));
  awaiting_hello_.remove_if([&](Descriptor& socket) {
    Hello hello{};
    Descriptor payload;
    const ssize_t got =
        receive_with_descriptor(socket, std::as_writable_bytes(std::span(&hello, 1)), payload);
    if (got < 0) return !would_block();
    if (got == sizeof hello && hello.proof == proof(rank_, hello.origin))
      add_unclaimed(hello.origin, Connection(std::move(socket)), std::move(payload));
    return true;
  });
}

Connector ConnectionManager::make_connector(std::vector<Path> paths, int peer,
                                            ConnectionId connection_id) const {
  return {std::move(paths), key_of(peer),
          fmt::format("{} {} {}", rank_, connection_id.group, connection_id.purpose), silence_};
}

Connector ConnectionManager::dial(int peer, ConnectionId connection_id, int nic) {
  return make_connector(paths_->to(endpoints_[peer], nic), peer, connection_id);
}

Connector ConnectionManager::dial_any(int peer, ConnectionId connection_id) {
  std::vector<Path> paths = paths_->to(endpoints_[peer], 0);
  for (Path& path : paths) path.timeouts.connect = 0ms;
  return make_connector(std::move(paths), peer, connection_id);
}

Connection ConnectionManager::advance(Connector& connector, int peer) {
  Connection connection;
  try {
    connection = connector.advance();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::system) throw;
    fail(ErrorCode::peer_lost,
         "rank {} cannot reach rank {} of the job at any of its addresses; a firewall must allow "
         "them (see TUTTI_PORTS and TUTTI_INTERFACE){}",
         rank_, peer, message_of(error));
  }
  if (!connection) return {};
  if (!encrypt_) connection.stop_encrypting();
  paths_->learn_from(connector);
  paths_->report(connector, connection, endpoints_[peer], peer);
  return connection;
}

Connection ConnectionManager::accept(int peer, ConnectionId connection_id) {
  const std::lock_guard lock(mutex_);
  if (auto entry = unclaimed_.extract({connection_id, peer}))
    return std::move(entry.mapped().connection);
  if (accept_error_) throw Error(*accept_error_);
  return {};
}

bool ConnectionManager::has_incoming(int peer, ConnectionId connection_id) {
  const std::lock_guard lock(mutex_);
  const Origin origin{connection_id, peer};
  return unclaimed_.contains(origin) ||
         std::count(handshaking_.begin(), handshaking_.end(), origin) > 0;
}

std::vector<std::pair<int, Connection>> ConnectionManager::answer_monitors() {
  const std::lock_guard lock(mutex_);
  accept_local_sockets();
  drop_abandoned();
  eventfd_t count = 0;
  std::vector<std::pair<int, Connection>> accepted;
  // kMonitors is 0, so the monitors' connections sort first.
  while (!unclaimed_.empty() &&
         unclaimed_.begin()->first.connection_id.group == ConnectionId::kMonitors) {
    auto entry = unclaimed_.extract(unclaimed_.begin());
    accepted.emplace_back(entry.key().rank, std::move(entry.mapped().connection));
  }
  if (!accepted.empty()) eventfd_read(monitor_event_.get(), &count);
  return accepted;
}

void ConnectionManager::add_interests(std::vector<pollfd>& interests) {
  const std::lock_guard lock(mutex_);
  interests.push_back({monitor_event_.get(), POLLIN, 0});
  interests.push_back({local_listener_.get(), POLLIN, 0});
  for (const Descriptor& socket : awaiting_hello_) interests.push_back({socket.get(), POLLIN, 0});
}

void ConnectionManager::accept_loop(Acceptor& acceptor) {
  const auto on_accepted = [&](Connection connection) {
    const Origin origin = parse_identity(connection.tls().identity());
    if (!encrypt_) connection.stop_encrypting();
    keep_alive(connection.socket(), silence_);
    paths_->steer(connection.socket());
    const std::lock_guard lock(mutex_);
    add_unclaimed(origin, std::move(connection), {});
  };
  std::vector<pollfd> interests;
  do {
    interests.assign(1, {stop_.get(), POLLIN, 0});
    std::optional<Error> error;
    std::vector<Origin> pending;
    try {
      acceptor.serve(on_accepted);
      acceptor.add_interests(interests);
      for (const std::string& identity : acceptor.pending_identities())
        pending.push_back(parse_identity(identity));
    } catch (...) {
      error = current_error();
    }
    {
      const std::lock_guard lock(mutex_);
      accept_error_ = error;
      handshaking_ = std::move(pending);
    }
    poll_for(interests, Acceptor::kMaxSleep);
  } while (interests[0].revents == 0);
}

Connection PendingConnection::advance() {
  if (connection_manager_.rank() > peer_) return connection_manager_.accept(peer_, connection_id_);
  if (!connector_) connector_ = connection_manager_.dial(peer_, connection_id_, nic_);
  return connection_manager_.advance(*connector_, peer_);
}

bool is_on_this_host(const Address& local) {
  return static_cast<bool>(connect_to(local, Clock::now() + kLocalConnectTimeout));
}

}  // namespace tutti
