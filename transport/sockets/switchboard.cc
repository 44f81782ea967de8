#include "transport/sockets/switchboard.h"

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

// The first frame on a local connection.
struct Greeting {
  int64_t rank;
  uint64_t line;
  Key proof;
};

}  // namespace

Switchboard::Switchboard()
    : own_{Address::local(random_word()), {}}, local_listener_(listen_at(own_.local)) {}

Switchboard::~Switchboard() {
  if (!thread_.joinable()) return;
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

void Switchboard::listen_on(const Interfaces& interfaces, PortRange ports) {
  for (const Interface& interface : interfaces.all) {
    std::vector<Address>& open = own_.interfaces.emplace_back();
    for (const Address& address : interface.addresses) {
      // Each interface gets its turn: one may have any number of addresses.
      if (listeners_.size() == kMostAddresses || open.size() == kMostAddresses / kMostCards) break;
      if (Descriptor listener = listen_within(address, ports))
        open.push_back(Address::of(listeners_.emplace_back(std::move(listener))));
    }
  }
  if (listeners_.empty()) fail(ErrorCode::system, "no network interface has a usable address");
}

void Switchboard::join(int rank, const Key& key, std::vector<Contact> contacts, bool encrypt) {
  rank_ = rank;
  key_ = key;
  contacts_ = std::move(contacts);
  encrypt_ = encrypt;
  if (listeners_.empty()) return;
  stop_ = Descriptor::event();
  const auto reception = std::make_shared<Reception>(std::move(listeners_), key_of(rank));
  thread_ = start_thread([this, reception] { take_calls(*reception); });
}

// Each rank has its own, so a call that reaches the wrong one fails.
Key Switchboard::key_of(int callee) const { return key_.derive(encode(callee)); }

Key Switchboard::proof(int callee, const Caller& caller) const {
  return key_.derive(encode(callee, caller.first, caller.second));
}

Descriptor Switchboard::dial_local(int peer, uint64_t line) const {
  Descriptor socket = connect_to(contacts_[peer].local, Clock::now() + kDialTime);
  if (!socket) {
    const std::string reason = std::generic_category().message(errno);
    throw Error(ErrorCode::peer_lost,
                fmt::format("cannot reach rank {} on this host: {}", peer, reason), {peer});
  }
  FramedSocket framed(Connection(std::move(socket)), 0);
  // A new socket always has room for it.
  framed.send(encode(Greeting{rank_, line, proof(peer, {rank_, line})}));
  return framed.release();
}

Descriptor Switchboard::answer_local(int peer, uint64_t line) {
  const std::lock_guard lock(mutex_);
  take_local_calls();
  auto call = on_hold_.extract({peer, line});
  return call ? call.mapped().release() : Descriptor();
}

// Only this user's processes get this far.
void Switchboard::take_local_calls() {
  while (Descriptor socket = accept_from(local_listener_))
    unidentified_.emplace_back(Connection(std::move(socket)), sizeof(Greeting));
  unidentified_.remove_if([&](FramedSocket& socket) {
    const auto frame = socket.receive();
    if (frame && frame->size() == sizeof(Greeting)) {
      const auto greeting = decode<Greeting>(*frame);
      const Caller caller(greeting.rank, greeting.line);
      if (greeting.proof == proof(rank_, caller)) on_hold_[caller] = Connection(socket.release());
    }
    return frame || !socket.is_open();
  });
}

Dial Switchboard::dial(int peer, uint64_t line, int card) {
  const auto& interfaces = contacts_[peer].interfaces;
  std::vector<Address> addresses;
  for (size_t i = 0; i < interfaces.size(); ++i) {
    // The card that is asked for, and then the others in their order.
    const size_t first = card % interfaces.size();
    const auto& next = interfaces[i == 0 ? first : i <= first ? i - 1 : i];
    addresses.insert(addresses.end(), next.begin(), next.end());
  }
  const std::lock_guard lock(mutex_);
  std::stable_partition(addresses.begin(), addresses.end(),
                        [&](const Address& one) { return !dead_ends_.contains(one.host()); });
  return {std::move(addresses), key_of(peer), fmt::format("{} {}", rank_, line)};
}

Connection Switchboard::advance(Dial& dial, int peer) {
  Connection connection;
  try {
    connection = dial.advance();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::system) throw;
    throw Error(ErrorCode::peer_lost,
                fmt::format("rank {} cannot reach rank {} at any of its addresses; a firewall must "
                            "allow them (see TUTTI_PORTS and TUTTI_INTERFACE){}",
                            rank_, peer, message_of(error)),
                {peer});
  }
  if (!connection) return {};
  if (!encrypt_) connection.stop_encrypting();
  const std::lock_guard lock(mutex_);
  for (const Address& loser : dial.losers()) dead_ends_.insert(loser.host());
  return connection;
}

Connection Switchboard::answer(int peer, uint64_t line) {
  const std::lock_guard lock(mutex_);
  if (auto call = on_hold_.extract({peer, line})) return std::move(call.mapped());
  if (trouble_) throw Error(*trouble_);
  return {};
}

std::vector<std::pair<int, Connection>> Switchboard::answer_all(uint64_t line) {
  const std::lock_guard lock(mutex_);
  take_local_calls();
  std::vector<std::pair<int, Connection>> calls;
  for (auto& [caller, connection] : on_hold_) {
    if (caller.second == line && caller.first >= 0 && caller.first < std::ssize(contacts_))
      calls.emplace_back(caller.first, std::move(connection));
  }
  std::erase_if(on_hold_, [&](const auto& call) { return call.first.second == line; });
  return calls;
}

void Switchboard::take_calls(Reception& reception) {
  const auto admit = [&](Connection connection) {
    Caller caller;
    std::istringstream(connection.tls().identity()) >> caller.first >> caller.second;
    if (!encrypt_) connection.stop_encrypting();
    const std::lock_guard lock(mutex_);
    on_hold_[caller] = std::move(connection);
  };
  std::vector<pollfd> interests;
  do {
    interests.assign(1, {stop_.get(), POLLIN, 0});
    std::optional<Error> trouble;
    try {
      reception.serve(admit);
      reception.add_interests(interests);
    } catch (...) {
      trouble = current_error();
    }
    {
      const std::lock_guard lock(mutex_);
      trouble_ = trouble;
    }
    poll_for(interests, Reception::kLongestSleep);
  } while (interests[0].revents == 0);
}

Connection Link::advance() {
  const bool dials = switchboard_.rank() < peer_;
  if (card_ == kLocal) {
    return Connection(dials ? switchboard_.dial_local(peer_, line_)
                            : switchboard_.answer_local(peer_, line_));
  }
  if (!dials) return switchboard_.answer(peer_, line_);
  if (!dial_) dial_ = switchboard_.dial(peer_, line_, card_);
  return switchboard_.advance(*dial_, peer_);
}

bool is_on_this_host(const Address& local) {
  return static_cast<bool>(connect_to(local, Clock::now() + kDialTime));
}

}  // namespace tutti
