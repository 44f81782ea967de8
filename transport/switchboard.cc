#include "transport/switchboard.h"

#include <cerrno>
#include <system_error>

#include "core/hash.h"
#include "core/wire.h"

namespace tutti {
namespace {
constexpr auto kDialTime = 20s;
constexpr auto kGreetingTime = 10min;
}  // namespace

Switchboard::Switchboard() : own_{Address::local(random_word()), {}} {
  listeners_.push_back(listen_on(own_.local));
}

void Switchboard::listen_on_cards(const std::vector<Interface>& cards) {
  for (const Interface& card : cards) {
    listeners_.push_back(listen_on(card.address));
    own_.cards.push_back(Address::of(listeners_.back()));
  }
}

void Switchboard::join(int rank, const JobKey& key, std::vector<Contact> contacts) {
  rank_ = rank;
  key_ = key;
  contacts_ = std::move(contacts);
}

Descriptor Switchboard::dial(int peer, uint64_t line, int card) const {
  const Address& address = card == kLocal ? contacts_[peer].local : contacts_[peer].cards.at(card);
  Descriptor socket = connect_to(address, Clock::now() + kDialTime);
  if (!socket) {
    const std::string reason = std::generic_category().message(errno);
    throw Error(ErrorCode::peer_lost,
                fmt::format("cannot reach rank {} {}: {}", peer,
                            card == kLocal ? "on this host"
                                           : "at " + address.host() +
                                                 " (TUTTI_INTERFACE picks another interface)",
                            reason),
                {peer});
  }
  FramedSocket framed(std::move(socket), 0);
  framed.send(encode(Greeting{key_, line, rank_}));  // A new socket always has room for it.
  return framed.release();
}

Descriptor Switchboard::answer(int peer, uint64_t line) {
  const std::lock_guard lock(mutex_);
  take_calls();
  auto call = on_hold_.extract({peer, line});
  return call ? std::move(call.mapped()) : Descriptor();
}

void Switchboard::take_calls() {
  for (const Descriptor& listener : listeners_) {
    while (Descriptor socket = accept_from(listener)) {
      unidentified_.emplace_back(FramedSocket(std::move(socket), sizeof(Greeting)),
                                 Clock::now() + kGreetingTime);
    }
  }
  unidentified_.remove_if([&](auto& entry) {
    auto& [socket, deadline] = entry;
    const auto frame = socket.receive();
    if (frame && frame->size() == sizeof(Greeting)) {
      const auto greeting = decode<Greeting>(*frame);
      if (greeting.key == key_) on_hold_[{greeting.rank, greeting.line}] = socket.release();
    }
    return frame || !socket.is_open() || Clock::now() > deadline;
  });
}

Descriptor Lines::link(int peer, int card) const {
  return switchboard->link(job_ranks[peer], mix(line, static_cast<uint64_t>(card)), card);
}

bool is_on_this_host(const Address& local) {
  return static_cast<bool>(connect_to(local, Clock::now() + kDialTime));
}

}  // namespace tutti
