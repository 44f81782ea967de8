#include "collective/p2p/protocol.h"

#include <algorithm>
#include <cstring>

#include "core/copy.h"
#include "core/error.h"

namespace tutti {
namespace {

std::string describe_elements(DataType type, uint16_t subtype, size_t bytes) {
  return fmt::format("{} x {}{}", name(type), bytes / size_of(type),
                     subtype == 0 ? "" : fmt::format(", subtype {}", subtype));
}

Stall stall_of(const P2pRequest::Item& item, milliseconds timeout, uint64_t bytes_moved) {
  return {.progress = mix(mix(item.request->timeout_epoch(), item.id), bytes_moved),
          .peer = item.peer,
          .timeout = timeout,
          .blocks = !item.request->is_deferred || timeout < kMaxTimeout};
}

}  // namespace

P2pProtocol::PeerState& P2pProtocol::add_peer(int peer) {
  return *(peers_[peer] = std::make_unique<PeerState>(&memory_));
}

void P2pProtocol::open(Item& item) {
  if (item.peer == any_source) return from_any_source_.add(item);
  PeerState& state = state_of(item.peer);
  state.open.add(item);
  if (!std::exchange(state.is_active, true)) active_.push_back(item.peer);
}

void P2pProtocol::finish(Item& item) {
  (item.peer == any_source ? from_any_source_ : peers_[item.peer]->open).remove(item);
  if (item.request->finish_one()) finished_.push_back(item.request);
}

void P2pProtocol::add(Item& item) {
  item.id = ++last_id_;
  // For fairness, read from the other peers first. Otherwise a source with a backlog of unexpected
  // messages would match every receive from any source.
  if (item.peer == any_source && matcher_.has_message(any_source, item.tag)) {
    for (int peer = 0; peer < std::ssize(peers_); ++peer) {
      if (peer == rank_ || matcher_.has_message(peer, item.tag)) continue;
      PeerState& state = state_of(peer);
      try_io(state.receive_error, [&] { receive_frame(peer, state); });
    }
  }
  open(item);
  item.sending ? add_send(item) : add_receive(item);
}

void P2pProtocol::add_receive(Item& receive) {
  if (auto message = matcher_.take_message(receive.peer, receive.tag))
    deliver(receive, std::move(*message));
  else
    matcher_.add_receive(receive);
}

void P2pProtocol::add_send(Item& send) {
  Header header{Kind::rts, send.type, send.subtype, send.tag, send.bytes, send.id};
  if (send.peer == rank_) return on_message({rank_, header, {}, &send});
  PeerState& state = state_of(send.peer);
  if (send.bytes <= thresholds.eager_bytes && header.cost() <= state.credit) {
    header.kind = Kind::eager;
    state.credit -= header.cost();
  } else {
    // Registered before the RTS is sent: the CTS may arrive before the transport reports that send.
    state.awaiting_cts.emplace(send.id, &send);
  }
  send.is_in_transfer = true;
  state.outgoing.push_back({header, &send});
}

bool P2pProtocol::try_send_now(const P2pOp& send) {
  ShmTransport* shm = transports_.open_shm_to(send.peer);
  if (shm == nullptr || send.bytes > thresholds.eager_bytes) return false;
  PeerState& state = state_of(send.peer);
  const Header header{Kind::eager, send.type, send.subtype, send.tag, send.bytes, 0};
  if (header.cost() > state.credit || !shm->has_room(send.peer, header.cost())) return false;
  state.credit -= header.cost();
  state.bytes_moved += shm->send(send.peer, {&header, sizeof header}, {send.data, send.bytes});
  return true;
}

bool P2pProtocol::try_receive_now(const P2pOp& receive, int polls) {
  const int peer = receive.peer;
  ShmTransport* shm = peer == any_source ? nullptr : transports_.open_shm_to(peer);
  if (shm == nullptr || receive.bytes > thresholds.eager_bytes) return false;
  PeerState& state = state_of(peer);
  if (state.incoming.moved > 0 || matcher_.has_message(peer, receive.tag)) return false;
  std::span<const std::byte> frame = shm->peek(peer);
  for (; frame.empty() && --polls > 0; frame = shm->peek(peer)) Backoff::relax();
  if (frame.size() < sizeof(Header) + receive.bytes) return false;
  Header header{};
  std::memcpy(&header, frame.data(), sizeof header);
  if (header.kind != Kind::eager || header.tag != receive.tag || header.type != receive.type ||
      header.subtype != receive.subtype || header.bytes != receive.bytes)
    return false;
  copy_bytes(receive.data, frame.data() + sizeof header, receive.bytes);
  shm->consume(peer, header.cost());
  state.credit_to_return += header.cost();
  state.bytes_moved += header.cost();
  return true;
}

// Checks that the message fits the receive, and binds a receive from any source to `source`.
void P2pProtocol::match(Item& receive, int source, const Header& header) {
  const bool fits =
      receive.may_be_shorter ? header.bytes <= receive.bytes : header.bytes == receive.bytes;
  if (!fits || header.type != receive.type || header.subtype != receive.subtype) {
    std::vector<int> both{std::min(source, rank_), std::max(source, rank_)};
    if (source == rank_) both.pop_back();
    throw Error(
        ErrorCode::mismatch,
        fmt::format("a send and its receive differ (tag {})\n  rank {} sends   {}\n  rank {} "
                    "receives   {}",
                    header.tag, source,
                    describe_elements(header.type, header.subtype, header.bytes), rank_,
                    describe_elements(receive.type, receive.subtype, receive.bytes)),
        both);
  }
  if (receive.peer == any_source) {
    from_any_source_.remove(receive);
    receive.peer = last_source_ = source;
    open(receive);
  }
  receive.is_in_transfer = true;
  if (header.kind == Kind::eager) peers_[source]->credit_to_return += header.cost();
}

void P2pProtocol::on_message(UnexpectedMessage message) {
  if (Item* receive = matcher_.take_receive(message.source, message.header.tag))
    deliver(*receive, std::move(message));
  else
    matcher_.add_message(std::move(message));
}

// Answers an RTS with a CTS, or copies the payload of an eager message or a send to self.
void P2pProtocol::deliver(Item& receive, UnexpectedMessage message) {
  match(receive, message.source, message.header);
  PeerState& state = *peers_[message.source];
  if (message.self_send == nullptr && message.header.kind == Kind::rts) {
    if (!try_post(receive, message.header.id, message.header.bytes))
      state.awaiting_data.emplace_back(message.header.id, &receive);
    state.outgoing.push_back(
        {{Kind::cts, {}, 0, 0, std::exchange(state.credit_to_return, 0), message.header.id}});
    return;
  }
  copy_bytes(receive.data,
             message.self_send != nullptr ? message.self_send->data : message.payload.data(),
             message.header.bytes);
  if (message.self_send != nullptr)
    finish(*message.self_send);
  else if (free_buffers_.size() < kMaxFreeBuffers)
    free_buffers_.push_back(std::move(message.payload));
  finish(receive);
}

bool P2pProtocol::sweep(std::vector<pollfd>* wakeups) {
  bool moved = false;
  if (from_any_source_.empty()) {
    for (size_t i = 0; i < active_.size(); ++i) moved |= progress_peer(active_[i], wakeups);
  } else {
    // Any peer may match. Go round-robin, starting after the one that matched last.
    const int ranks = static_cast<int>(peers_.size());
    for (int step = 1, last = last_source_; step <= ranks; ++step)
      moved |= progress_peer((last + step) % ranks, wakeups);
  }
  std::erase_if(active_, [&](int peer) {
    peers_[peer]->is_active = !peers_[peer]->open.empty();
    return !peers_[peer]->is_active;
  });
  return moved;
}

// Runs `io` unless its direction has ended. A lost connection is stored in `error`, not thrown.
template <class Io>
void P2pProtocol::try_io(std::string& error, Io io) try {
  if (error.empty()) io();
} catch (const Error& caught) {
  if (caught.code() != ErrorCode::peer_lost) throw;
  // The peer may simply have finished. The monitor decides whether a wait for it is an error.
  error = message_of(caught).empty() ? "the stream has ended" : message_of(caught);
  has_new_error_ = true;
}

bool P2pProtocol::progress_peer(int peer, std::vector<pollfd>* wakeups) {
  if (peer == rank_) return false;
  PeerState& state = state_of(peer);
  // A rank with only sends open reads too: it needs the CTS, and the peer may have to finish its
  // own sends before it posts the receive.
  const auto expects_input = [&] { return !state.open.empty() || !from_any_source_.empty(); };
  if (!expects_input() || !state.receive_error.empty()) return false;
  for (const bool sending : {true, false}) {
    if (wakeups == nullptr || (sending && (state.outgoing.empty() || !state.send_error.empty())))
      continue;
    const auto [descriptor, events] = transports_.to(peer).arm(peer, sending);
    wakeups->push_back({descriptor, events, 0});
  }
  const uint64_t before = state.bytes_moved;
  try_io(state.send_error, [&] {
    send_frames(peer, state);
    advance_posted(state, state.posted_sends);
  });
  // Before the stream, whose end would otherwise hide the last of this data.
  try_io(state.receive_error, [&] { advance_posted(state, state.posted_receives); });
  if (expects_input()) try_io(state.receive_error, [&] { receive_frame(peer, state); });
  return state.bytes_moved > before;
}

// `id` is the send's. Returns false if the message's data goes in the stream.
bool P2pProtocol::try_post(Item& item, uint64_t id, size_t bytes) {
  ZeroCopyTransport* transport = transports_.zero_copy_to(item.peer, bytes);
  if (transport == nullptr) return false;
  PeerState& state = *peers_[item.peer];
  (item.sending ? state.posted_sends : state.posted_receives)
      .push_back({{*transport, item.peer, item.sending, id, {item.data, bytes}, bytes}, &item});
  return true;
}

inline void P2pProtocol::advance_posted(PeerState& state, PostedQueue& queue) {
  if (queue.empty()) return;
  for (size_t i = 0; i < std::min(queue.size(), kMaxMovingMessages); ++i)
    state.bytes_moved += queue[i].message.advance(0) ? 1 : 0;
  for (; !queue.empty() && queue.front().message.done(); queue.pop_front())
    finish(*queue.front().item);
}

void P2pProtocol::send_frames(int peer, PeerState& state) {
  for (; !state.outgoing.empty(); state.outgoing.pop_front()) {
    Frame& frame = state.outgoing.front();
    const size_t head = std::min(frame.moved, sizeof(Header));
    const size_t body = frame.moved - head;
    const size_t sent = transports_.to(peer).send(
        peer, {reinterpret_cast<std::byte*>(&frame.header) + head, sizeof(Header) - head},
        {frame.item != nullptr ? frame.item->data + body : nullptr, frame.header.payload() - body});
    state.bytes_moved += sent;
    frame.moved += sent;
    if (frame.moved < sizeof(Header) + frame.header.payload()) return;
    if (frame.header.kind == Kind::rts) {
      frame.item->is_in_transfer = !state.awaiting_cts.contains(frame.header.id);
    } else if (frame.item != nullptr) {
      finish(*frame.item);
    }
  }
}

void P2pProtocol::receive_frame(int peer, PeerState& state) {
  Frame& frame = state.incoming;
  const auto receive = [&](std::byte* whole, size_t at, size_t size) {
    const size_t got = at < size ? transports_.to(peer).receive(peer, whole + at, size - at) : 0;
    state.bytes_moved += got;
    frame.moved += got;
    return at + got == size;
  };
  if (frame.moved < sizeof(Header)) {
    if (!receive(reinterpret_cast<std::byte*>(&frame.header), frame.moved, sizeof(Header))) return;
    on_header(peer, state);
  }
  if (receive(frame.item != nullptr ? frame.item->data : state.unexpected_payload.data(),
              frame.moved - sizeof(Header), frame.header.payload())) {
    on_frame_end(peer, state);
  }
}

// Validates a complete header, and chooses where its payload goes.
void P2pProtocol::on_header(int peer, PeerState& state) {
  Frame& frame = state.incoming;
  if (frame.header.kind > Kind::data || frame.header.type > DataType::boolean ||
      (frame.header.kind == Kind::eager && frame.header.bytes > thresholds.eager_bytes)) {
    fail(ErrorCode::system, "rank {} sent a damaged header", peer);
  }
  if (frame.header.kind == Kind::data) {
    if (state.awaiting_data.empty() || state.awaiting_data.front().first != frame.header.id ||
        frame.header.bytes > state.awaiting_data.front().second->bytes)
      fail(ErrorCode::system, "rank {} sent data that was not asked for", peer);
    frame.item = state.awaiting_data.front().second;
    state.awaiting_data.pop_front();
  } else if (frame.header.kind == Kind::eager) {
    frame.item = matcher_.take_receive(peer, frame.header.tag);
    if (frame.item != nullptr) return match(*frame.item, peer, frame.header);
    if (!free_buffers_.empty()) {
      state.unexpected_payload = std::move(free_buffers_.back());
      free_buffers_.pop_back();
    }
    state.unexpected_payload.resize(frame.header.bytes);
  }
}

void P2pProtocol::on_frame_end(int peer, PeerState& state) {
  const Frame frame = std::exchange(state.incoming, {});
  if (frame.item != nullptr) return finish(*frame.item);
  if (frame.header.kind != Kind::cts)
    return on_message({peer, frame.header, std::exchange(state.unexpected_payload, {}), nullptr});

  const auto entry = state.awaiting_cts.extract(frame.header.id);
  if (!entry) fail(ErrorCode::system, "rank {} accepted a message that was not offered", peer);
  Item& send = *entry.mapped();
  send.is_in_transfer = true;
  state.credit += frame.header.bytes;
  if (!try_post(send, send.id, send.bytes))
    state.outgoing.push_back({{Kind::data, send.type, 0, 0, send.bytes, send.id}, &send});
}

InFlight P2pProtocol::in_flight_from(int peer) {
  PeerState& state = state_of(peer);
  if (peer == rank_ || !state.receive_error.empty()) return InFlight::none;
  return state.bytes_moved != state.bytes_moved_when_listed ? InFlight::until_end
                                                            : transports_.in_flight_from(peer);
}

void P2pProtocol::list_stalls(std::vector<Stall>& stalls) {
  for (const int peer : active_) {
    const PeerState& state = *peers_[peer];
    state.open.for_each_watched([&](const Item& item, milliseconds timeout) {
      // Other messages of the pair are no progress for one that has no match.
      Stall& stall =
          stalls.emplace_back(stall_of(item, timeout, item.is_in_transfer ? state.bytes_moved : 0));
      stall.connection_error =
          item.sending && state.receive_error.empty() ? state.send_error : state.receive_error;
      stall.in_flight = in_flight_from(peer);
    });
  }
  // A receive from any source has one stall of its own, and an optional one for each broken
  // connection.
  InFlight from_any = InFlight::none;
  for (int peer = 0; peer < std::ssize(peers_) && !from_any_source_.empty(); ++peer) {
    if (from_any != InFlight::until_end && in_flight_from(peer) != InFlight::none)
      from_any = in_flight_from(peer);
    if (const std::string& error = state_of(peer).receive_error; !error.empty())
      stalls.push_back({.progress = static_cast<uint64_t>(peer),
                        .peer = peer,
                        .connection_error = error,
                        .is_optional = true});
  }
  from_any_source_.for_each_watched([&](const Item& item, milliseconds timeout) {
    stalls.emplace_back(stall_of(item, timeout, 0)).in_flight = from_any;
  });
  for (const auto& state : peers_) {
    if (state) state->bytes_moved_when_listed = state->bytes_moved;
  }
}

void P2pProtocol::cancel_deferred_receives() {
  for (Item* receive : matcher_.take_deferred_receives()) {
    receive->request->is_cancelled = true;
    finish(*receive);
  }
}

void P2pProtocol::clear() {
  transports_.cancel();
  matcher_.clear();
  for (auto& state : peers_) state.reset();
  active_.clear();
  from_any_source_ = {};
  finished_.clear();
}

}  // namespace tutti
