#include "transport/sockets/connection_manager.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <sstream>
#include <system_error>

#include "core/hash.h"
#include "core/threads.h"
#include "core/wire.h"

namespace tutti {
namespace {

constexpr auto kDialTime = 20s;

constexpr auto kKeepAbandonedCalls = 1min;
constexpr size_t kClosedGroupsKept = 1024;

}  // namespace

// The first message on a local connection.
struct ConnectionManager::Greeting {
  Caller caller;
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
  for (const Interface& interface : interfaces.all) {
    std::vector<Address>& open = own_.interfaces.emplace_back();
    for (const Address& address : interface.addresses) {
      // Each interface gets its turn: one may have any number of addresses.
      if (listeners_.size() == kMaxAddresses || open.size() == kMaxAddresses / kMaxNics) break;
      if (Descriptor listener = listen_within(address, ports))
        open.push_back(Address::of(listeners_.emplace_back(std::move(listener))));
    }
  }
  if (listeners_.empty()) fail(ErrorCode::system, "no network interface has a usable address");
}

void ConnectionManager::join(int rank, const Key& key, std::vector<Endpoint> endpoints,
                             bool encrypt, milliseconds silence) {
  silence_ = silence;
  rank_ = rank;
  key_ = key;
  endpoints_ = std::move(endpoints);
  encrypt_ = encrypt;
  if (listeners_.empty()) return;
  stop_ = Descriptor::event();
  const auto acceptor = std::make_shared<Acceptor>(std::move(listeners_), key_of(rank));
  thread_ = start_thread([this, acceptor] { take_calls(*acceptor); });
}

// Each rank has its own, so a call that reaches the wrong one fails.
Key ConnectionManager::key_of(int callee) const { return key_.derive(encode(callee)); }

Key ConnectionManager::proof(int callee, const Caller& caller) const {
  return key_.derive(encode(callee, caller));
}

ConnectionManager::Caller ConnectionManager::parse(const std::string& identity) {
  Caller caller;
  std::istringstream(identity) >> caller.rank >> caller.connection_id.group >>
      caller.connection_id.purpose;
  return caller;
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
  std::erase_if(on_hold_,
                [&](const auto& call) { return call.first.connection_id.group == group; });
}

void ConnectionManager::hold(const Caller& caller, Connection connection, Descriptor payload) {
  const uint64_t group = caller.connection_id.group;
  if (caller.rank < 0 || caller.rank >= std::ssize(endpoints_)) return;
  if (!open_groups_.contains(group) &&
      std::count(closed_groups_.begin(), closed_groups_.end(), group) > 0)
    return;
  on_hold_[caller] = {std::move(connection), std::move(payload), clock_.look()};
  if (group == ConnectionId::kMonitors) eventfd_write(monitor_called_.get(), 1);
}

void ConnectionManager::drop_abandoned_calls() {
  const Clock::duration now = clock_.look();
  if (now < next_drop_) return;
  next_drop_ = now + 1s;
  std::erase_if(on_hold_, [&](const auto& call) {
    return !open_groups_.contains(call.first.connection_id.group) &&
           now - call.second.since > kKeepAbandonedCalls &&
           poll_for(call.second.connection.socket(), POLLRDHUP, 0us);
  });
}

Descriptor ConnectionManager::connect_local(int peer, Deadline deadline) const {
  Descriptor socket = connect_to(endpoints_[peer].local, deadline);
  if (socket || errno == EAGAIN) return socket;
  const std::string reason = std::generic_category().message(errno);
  fail(ErrorCode::peer_lost, "cannot reach rank {} of the job on this host: {}", peer, reason);
}

std::string ConnectionManager::greeting(int peer, ConnectionId connection_id) const {
  return encode(Greeting{{connection_id, rank_}, proof(peer, {connection_id, rank_})});
}

Descriptor ConnectionManager::dial_local(int peer, ConnectionId connection_id,
                                         const Descriptor& payload) {
  Descriptor socket = connect_local(peer, Clock::now() + kDialTime);
  if (!socket) fail(ErrorCode::peer_lost, "rank {} of the job takes no connections", peer);
  // The other ranks' monitors take the descriptors that are on their way, which makes room.
  for (RunningClock clock; !send_with_descriptor(socket, greeting(peer, connection_id), payload);) {
    if (clock.look() > kDialTime) fail_errno("pass a descriptor to another rank");
    std::this_thread::sleep_for(2ms);
  }
  return socket;
}

Descriptor ConnectionManager::try_dial_local(int peer, ConnectionId connection_id) const {
  Descriptor socket = connect_local(peer, Clock::now());
  if (socket) send_with_descriptor(socket, greeting(peer, connection_id), {});
  return socket;
}

std::optional<LocalCall> ConnectionManager::answer_local(int peer, ConnectionId connection_id) {
  const std::lock_guard lock(mutex_);
  take_local_calls();
  auto call = on_hold_.extract({connection_id, peer});
  if (!call) return std::nullopt;
  if (!call.mapped().payload) {
    errno = EMFILE;  // The one reason for which the kernel drops a descriptor on its way in.
    fail_errno("take a descriptor from another rank");
  }
  return LocalCall{call.mapped().connection.release(), std::move(call.mapped().payload)};
}

// Only this user's processes get this far. A greeting is one message, and arrives whole.
void ConnectionManager::take_local_calls() {
  while (Descriptor socket = accept_from(local_listener_))
    unidentified_.push_back(std::move(socket));
  unidentified_.remove_if([&](Descriptor& socket) {
    Greeting heard{};
    Descriptor payload;
    const ssize_t got =
        receive_with_descriptor(socket, std::as_writable_bytes(std::span(&heard, 1)), payload);
    if (got < 0) return !would_block();
    if (got == sizeof heard && heard.proof == proof(rank_, heard.caller))
      hold(heard.caller, Connection(std::move(socket)), std::move(payload));
    return true;
  });
}

Connector ConnectionManager::dial(int peer, ConnectionId connection_id, int nic) {
  const auto& interfaces = endpoints_[peer].interfaces;
  std::vector<Address> addresses;
  for (size_t i = 0; i < interfaces.size(); ++i) {
    // The NIC that is asked for, and then the others in their order.
    const size_t first = nic % interfaces.size();
    const auto& next = interfaces[i == 0 ? first : i <= first ? i - 1 : i];
    addresses.insert(addresses.end(), next.begin(), next.end());
  }
  const std::lock_guard lock(mutex_);
  const auto outcome = [&](const Address& one) {
    const auto known = reached_.find(one.host());
    return known == reached_.end() ? std::nullopt : std::optional(known->second);
  };
  std::stable_partition(addresses.begin(), addresses.end(),
                        [&](const Address& one) { return outcome(one).value_or(true); });
  const size_t proven =
      std::find_if(addresses.begin(), addresses.end(),
                   [&](const Address& one) { return !outcome(one).value_or(false); }) -
      addresses.begin();
  return {std::move(addresses), key_of(peer),
          fmt::format("{} {} {}", rank_, connection_id.group, connection_id.purpose), silence_,
          proven};
}

Connection ConnectionManager::advance(Connector& dial, int peer) {
  Connection connection;
  try {
    connection = dial.advance();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::system) throw;
    fail(ErrorCode::peer_lost,
         "rank {} cannot reach rank {} of the job at any of its addresses; a firewall must allow "
         "them (see TUTTI_PORTS and TUTTI_INTERFACE){}",
         rank_, peer, message_of(error));
  }
  if (!connection) return {};
  if (!encrypt_) connection.stop_encrypting();
  const std::lock_guard lock(mutex_);
  for (const Address& loser : dial.losers()) reached_[loser.host()] = false;
  reached_[dial.winner().host()] = true;
  return connection;
}

Connection ConnectionManager::answer(int peer, ConnectionId connection_id) {
  const std::lock_guard lock(mutex_);
  if (auto call = on_hold_.extract({connection_id, peer}))
    return std::move(call.mapped().connection);
  if (trouble_) throw Error(*trouble_);
  return {};
}

bool ConnectionManager::is_calling(int peer, ConnectionId connection_id) {
  const std::lock_guard lock(mutex_);
  const Caller caller{connection_id, peer};
  return on_hold_.contains(caller) ||
         std::count(shaking_hands_.begin(), shaking_hands_.end(), caller) > 0;
}

std::vector<std::pair<int, Connection>> ConnectionManager::answer_monitors() {
  const std::lock_guard lock(mutex_);
  take_local_calls();
  drop_abandoned_calls();
  eventfd_t count = 0;
  std::vector<std::pair<int, Connection>> calls;
  // Their line sorts first.
  while (!on_hold_.empty() &&
         on_hold_.begin()->first.connection_id.group == ConnectionId::kMonitors) {
    auto call = on_hold_.extract(on_hold_.begin());
    calls.emplace_back(call.key().rank, std::move(call.mapped().connection));
  }
  if (!calls.empty()) eventfd_read(monitor_called_.get(), &count);
  return calls;
}

void ConnectionManager::add_interests(std::vector<pollfd>& interests) {
  const std::lock_guard lock(mutex_);
  interests.push_back({monitor_called_.get(), POLLIN, 0});
  interests.push_back({local_listener_.get(), POLLIN, 0});
  for (const Descriptor& socket : unidentified_) interests.push_back({socket.get(), POLLIN, 0});
}

void ConnectionManager::take_calls(Acceptor& acceptor) {
  const auto admit = [&](Connection connection) {
    const Caller caller = parse(connection.tls().identity());
    if (!encrypt_) connection.stop_encrypting();
    const std::lock_guard lock(mutex_);
    hold(caller, std::move(connection), {});
  };
  std::vector<pollfd> interests;
  do {
    interests.assign(1, {stop_.get(), POLLIN, 0});
    std::optional<Error> trouble;
    std::vector<Caller> pending;
    try {
      acceptor.serve(admit);
      acceptor.add_interests(interests);
      for (const std::string& identity : acceptor.pending_identities())
        pending.push_back(parse(identity));
    } catch (...) {
      trouble = current_error();
    }
    {
      const std::lock_guard lock(mutex_);
      trouble_ = trouble;
      shaking_hands_ = std::move(pending);
    }
    poll_for(interests, Acceptor::kMaxSleep);
  } while (interests[0].revents == 0);
}

Connection PendingConnection::advance() {
  if (connection_manager_.rank() > peer_) return connection_manager_.answer(peer_, connection_id_);
  if (!dial_) dial_ = connection_manager_.dial(peer_, connection_id_, nic_);
  return connection_manager_.advance(*dial_, peer_);
}

bool is_on_this_host(const Address& local) {
  return static_cast<bool>(connect_to(local, Clock::now() + kDialTime));
}

}  // namespace tutti
