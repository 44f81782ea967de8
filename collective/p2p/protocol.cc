#include "collective/p2p/protocol.h"

#include <algorithm>

#include "core/error.h"

namespace tutti {

P2pProtocol::Pair& P2pProtocol::pair_with(int peer) {
  if (!pairs_[peer]) pairs_[peer] = std::make_unique<Pair>(&memory_);
  return *pairs_[peer];
}

void P2pProtocol::open(Item& item) {
  if (item.peer == any_source) return from_any_source_.add(item);
  Pair& pair = pair_with(item.peer);
  pair.open.add(item);
  if (!std::exchange(pair.is_active, true)) active_.push_back(item.peer);
}

void P2pProtocol::finish(Item& item) {
  pairs_[item.peer]->open.remove(item);
  if (item.request->finish_one()) finished_.push_back(item.request);
}

void P2pProtocol::add(Item& item) {
  item.id = ++ids_;
  // A source whose messages are here already must not keep the others from being heard.
  if (item.peer == any_source && matcher_.has_message(any_source, item.tag)) {
    for (int peer = 0; peer < std::ssize(pairs_); ++peer) {
      if (peer == rank_ || matcher_.has_message(peer, item.tag)) continue;
      Pair& pair = pair_with(peer);
      unless_ended(pair.receive_error, [&] { pull(peer, pair); });
    }
  }
  open(item);
  item.sending ? add_send(item) : add_receive(item);
}

void P2pProtocol::add_receive(Item& receive) {
  if (auto message = matcher_.take_message(receive.peer, receive.tag))
    hand_over(receive, std::move(*message));
  else
    matcher_.add_receive(receive);
}

void P2pProtocol::add_send(Item& send) {
  Header header{Kind::rts, send.type, 0, send.tag, send.bytes, send.id};
  if (send.peer == rank_) return arrive({rank_, header, {}, &send});
  Pair& pair = pair_with(send.peer);
  if (send.bytes <= kEagerBytes && header.cost() <= pair.credit) {
    header.kind = Kind::eager;
    pair.credit -= header.cost();
  } else {
    // Now, since the acceptance may arrive before a transport reports the offer as sent.
    pair.offered.emplace(send.id, &send);
  }
  send.is_under_way = true;
  pair.outgoing.push_back({header, &send});
}

void P2pProtocol::match(Item& receive, int source, const Header& header) {
  const bool fits =
      receive.may_be_shorter ? header.bytes <= receive.bytes : header.bytes == receive.bytes;
  if (!fits || header.type != receive.type) {
    std::vector<int> both{std::min(source, rank_), std::max(source, rank_)};
    if (source == rank_) both.pop_back();
    throw Error(
        ErrorCode::mismatch,
        fmt::format("a send and its receive differ (tag {})\n  rank {} sends   {} x {}\n  rank {} "
                    "receives   {} x {}",
                    header.tag, source, name(header.type), header.bytes / size_of(header.type),
                    rank_, name(receive.type), receive.bytes / size_of(receive.type)),
        both);
  }
  if (receive.peer == any_source) {
    from_any_source_.remove(receive);
    receive.peer = last_source_ = source;
    open(receive);
  }
  receive.is_under_way = true;
  if (header.kind == Kind::eager) pairs_[source]->owed += header.cost();
}

void P2pProtocol::arrive(UnexpectedMessage message) {
  if (Item* receive = matcher_.take_receive(message.source, message.header.tag))
    hand_over(*receive, std::move(message));
  else
    matcher_.add_message(std::move(message));
}

void P2pProtocol::hand_over(Item& receive, UnexpectedMessage message) {
  match(receive, message.source, message.header);
  Pair& pair = *pairs_[message.source];
  if (message.own == nullptr && message.header.kind == Kind::rts) {
    pair.accepted.emplace_back(message.header.id, &receive);
    pair.outgoing.push_back(
        {{Kind::cts, {}, 0, 0, std::exchange(pair.owed, 0), message.header.id}});
    return;
  }
  std::copy_n(message.own != nullptr ? message.own->data : message.payload.data(),
              message.header.bytes, receive.data);
  if (message.own != nullptr)
    finish(*message.own);
  else if (spare_.size() < kMaxSpareBuffers)
    spare_.push_back(std::move(message.payload));
  finish(receive);
}

bool P2pProtocol::sweep(std::vector<pollfd>* wakeups) {
  bool moved = false;
  if (from_any_source_.empty()) {
    for (size_t i = 0; i < active_.size(); ++i) moved |= serve(active_[i], wakeups);
  } else {
    // The source that was served last is asked last.
    const int ranks = static_cast<int>(pairs_.size());
    for (int step = 1, last = last_source_; step <= ranks; ++step)
      moved |= serve((last + step) % ranks, wakeups);
  }
  std::erase_if(active_, [&](int peer) {
    pairs_[peer]->is_active = !pairs_[peer]->open.empty();
    return !pairs_[peer]->is_active;
  });
  return moved;
}

template <class Move>
void P2pProtocol::unless_ended(std::string& error, Move move) try {
  if (error.empty()) move();
} catch (const Error& caught) {
  if (caught.code() != ErrorCode::peer_lost) throw;
  // It may only have finished. The monitor judges whoever still waits for it.
  error = message_of(caught).empty() ? "the stream has ended" : message_of(caught);
  has_new_break_ = true;
}

bool P2pProtocol::serve(int peer, std::vector<pollfd>* wakeups) {
  if (peer == rank_) return false;
  Pair& pair = pair_with(peer);
  // A rank that sends also listens: the peer's own sends may be what its receives are behind.
  const auto listens = [&] { return !pair.open.empty() || !from_any_source_.empty(); };
  if (!listens() || !pair.receive_error.empty()) return false;
  for (const bool sending : {true, false}) {
    if (wakeups == nullptr || (sending && (pair.outgoing.empty() || !pair.send_error.empty())))
      continue;
    const auto [descriptor, events] = transports_.to(peer).arm(peer, sending);
    wakeups->push_back({descriptor, events, 0});
  }
  const uint64_t before = pair.traffic;
  unless_ended(pair.send_error, [&] { push(peer, pair); });
  if (listens()) unless_ended(pair.receive_error, [&] { pull(peer, pair); });
  return pair.traffic > before;
}

void P2pProtocol::push(int peer, Pair& pair) {
  for (; !pair.outgoing.empty(); pair.outgoing.pop_front()) {
    Frame& frame = pair.outgoing.front();
    const size_t head = std::min(frame.moved, sizeof(Header));
    const size_t body = frame.moved - head;
    const size_t sent = transports_.to(peer).send(
        peer, {reinterpret_cast<std::byte*>(&frame.header) + head, sizeof(Header) - head},
        {frame.item != nullptr ? frame.item->data + body : nullptr, frame.header.payload() - body});
    pair.traffic += sent;
    frame.moved += sent;
    if (frame.moved < sizeof(Header) + frame.header.payload()) return;
    if (frame.header.kind == Kind::rts) {
      frame.item->is_under_way = !pair.offered.contains(frame.header.id);
    } else if (frame.item != nullptr) {
      finish(*frame.item);
    }
  }
}

void P2pProtocol::pull(int peer, Pair& pair) {
  Frame& frame = pair.incoming;
  const auto receive = [&](std::byte* whole, size_t at, size_t size) {
    const size_t got = at < size ? transports_.to(peer).receive(peer, whole + at, size - at) : 0;
    pair.traffic += got;
    frame.moved += got;
    return at + got == size;
  };
  if (frame.moved < sizeof(Header)) {
    if (!receive(reinterpret_cast<std::byte*>(&frame.header), frame.moved, sizeof(Header))) return;
    open_frame(peer, pair);
  }
  if (receive(frame.item != nullptr ? frame.item->data : pair.unclaimed.data(),
              frame.moved - sizeof(Header), frame.header.payload())) {
    close_frame(peer, pair);
  }
}

// Finds where the payload goes.
void P2pProtocol::open_frame(int peer, Pair& pair) {
  Frame& frame = pair.incoming;
  if (frame.header.kind > Kind::data || frame.header.type > DataType::boolean ||
      (frame.header.kind == Kind::eager && frame.header.bytes > kEagerBytes)) {
    fail(ErrorCode::system, "rank {} sent a damaged header", peer);
  }
  if (frame.header.kind == Kind::data) {
    if (pair.accepted.empty() || pair.accepted.front().first != frame.header.id ||
        frame.header.bytes > pair.accepted.front().second->bytes)
      fail(ErrorCode::system, "rank {} sent data that was not asked for", peer);
    frame.item = pair.accepted.front().second;
    pair.accepted.pop_front();
  } else if (frame.header.kind == Kind::eager) {
    frame.item = matcher_.take_receive(peer, frame.header.tag);
    if (frame.item != nullptr) return match(*frame.item, peer, frame.header);
    if (!spare_.empty()) {
      pair.unclaimed = std::move(spare_.back());
      spare_.pop_back();
    }
    pair.unclaimed.resize(frame.header.bytes);
  }
}

void P2pProtocol::close_frame(int peer, Pair& pair) {
  const Frame frame = std::exchange(pair.incoming, {});
  if (frame.item != nullptr) return finish(*frame.item);
  if (frame.header.kind != Kind::cts)
    return arrive({peer, frame.header, std::exchange(pair.unclaimed, {}), nullptr});

  const auto offer = pair.offered.extract(frame.header.id);
  if (!offer) fail(ErrorCode::system, "rank {} accepted a message that was not offered", peer);
  Item& send = *offer.mapped();
  send.is_under_way = true;
  pair.credit += frame.header.bytes;
  pair.outgoing.push_back({{Kind::data, send.type, 0, 0, send.bytes, send.id}, &send});
}

InFlight P2pProtocol::in_flight_from(int peer) {
  Pair& pair = pair_with(peer);
  if (peer == rank_ || !pair.receive_error.empty()) return InFlight::none;
  return pair.traffic != pair.traffic_when_listed ? InFlight::until_end
                                                  : transports_.in_flight_from(peer);
}

void P2pProtocol::list_stalls(std::vector<Stall>& stalls) {
  for (const int peer : active_) {
    const Pair& pair = *pairs_[peer];
    pair.open.for_each_oldest([&](const Item& item) {
      // Other messages of the pair are no progress for one that has no match.
      stalls.push_back({.progress = mix(mix(0, item.id), item.is_under_way ? pair.traffic : 0),
                        .peer = peer,
                        .timeout = item.request->timeout,
                        .broken = item.sending && pair.receive_error.empty() ? pair.send_error
                                                                             : pair.receive_error,
                        .in_flight = in_flight_from(peer)});
    });
  }
  InFlight from_any = InFlight::none;
  for (int peer = 0; peer < std::ssize(pairs_) && !from_any_source_.empty(); ++peer) {
    if (from_any != InFlight::until_end && in_flight_from(peer) != InFlight::none)
      from_any = in_flight_from(peer);
    if (const std::string& error = pair_with(peer).receive_error; !error.empty())
      stalls.push_back({.progress = static_cast<uint64_t>(peer),
                        .peer = peer,
                        .broken = error,
                        .is_optional = true});
  }
  from_any_source_.for_each_oldest([&](const Item& item) {
    stalls.push_back({.progress = mix(mix(0, item.id), 0),
                      .timeout = item.request->timeout,
                      .in_flight = from_any});
  });
  for (const auto& pair : pairs_) {
    if (pair) pair->traffic_when_listed = pair->traffic;
  }
}

void P2pProtocol::clear() {
  matcher_.clear();
  for (auto& pair : pairs_) pair.reset();
  active_.clear();
  from_any_source_ = {};
  finished_.clear();
}

}  // namespace tutti
