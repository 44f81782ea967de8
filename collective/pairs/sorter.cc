#include "collective/pairs/sorter.h"

#include <algorithm>

#include "core/error.h"

namespace tutti {
namespace {

// Removes and returns the first entry that is `wanted`.
template <class T, class Wanted>
std::optional<T> take_first(std::vector<T>& entries, Wanted wanted) {
  const auto found = std::find_if(entries.begin(), entries.end(), wanted);
  if (found == entries.end()) return std::nullopt;
  std::optional<T> entry(std::move(*found));
  entries.erase(found);
  return entry;
}

bool wants(const Parcel& receive, int source, int tag) {
  return receive.tag == tag && (receive.peer == source || receive.peer == any_source);
}

}  // namespace

void Sorter::add(Item& item) {
  item.id = ++ids_;
  if (!item.sending) {
    auto early = take_first(early_, [&](const Early& message) {
      return wants(item, message.source, message.header.tag);
    });
    if (early)
      hand_over(item, std::move(*early));
    else
      receives_.push_back(&item);
    return;
  }
  Header header{Kind::offer, item.type, 0, item.tag, item.bytes, item.id};
  if (item.peer == rank_) return arrive({rank_, header, {}, &item});
  Pair& pair = pairs_[item.peer];
  const bool eager = item.bytes <= kEagerBytes && header.cost() <= pair.credit;
  if (eager) {
    header.kind = Kind::eager;
    pair.credit -= header.cost();
  } else {
    pair.offered.push_back(&item);
  }
  pair.outgoing.push_back({header, eager ? &item : nullptr});
}

Sorter::Item* Sorter::claim_receive(int source, const Header& header) {
  return take_first(receives_, [&](const Item* item) { return wants(*item, source, header.tag); })
      .value_or(nullptr);
}

void Sorter::match(Item& receive, int source, const Header& header) {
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
  receive.peer = source;
  if (header.kind == Kind::eager) pairs_[source].owed += header.cost();
}

void Sorter::arrive(Early message) {
  Item* receive = claim_receive(message.source, message.header);
  if (receive != nullptr)
    hand_over(*receive, std::move(message));
  else
    early_.push_back(std::move(message));
}

void Sorter::hand_over(Item& receive, Early message) {
  match(receive, message.source, message.header);
  Pair& pair = pairs_[message.source];
  if (message.own == nullptr && message.header.kind == Kind::offer) {
    pair.accepted.emplace_back(message.header.id, &receive);
    pair.outgoing.push_back(
        {{Kind::accept, {}, 0, 0, std::exchange(pair.owed, 0), message.header.id}});
    return;
  }
  std::copy_n(message.own != nullptr ? message.own->data : message.payload.data(),
              message.header.bytes, receive.data);
  if (message.own != nullptr)
    message.own->finish();
  else
    spare_.push_back(std::move(message.payload));
  receive.finish();
}

bool Sorter::expects_from(int peer) const {
  const Pair& pair = pairs_[peer];
  return pair.incoming.moved > 0 || !pair.offered.empty() || !pair.accepted.empty() ||
         std::any_of(receives_.begin(), receives_.end(),
                     [&](const Item* item) { return wants(*item, peer, item->tag); });
}

bool Sorter::sweep(std::vector<pollfd>* wakeups) {
  bool moved = false;
  for (int peer = 0; peer < std::ssize(pairs_); ++peer) {
    Pair& pair = pairs_[peer];
    const uint64_t before = pair.traffic;
    // A rank that sends also listens: the peer's own sends may be what its receives are behind.
    if (peer == rank_ || pair.broken || (pair.outgoing.empty() && !expects_from(peer))) continue;
    for (const bool sending : {true, false}) {
      if (wakeups == nullptr || (sending && pair.outgoing.empty())) continue;
      const auto [descriptor, events] = mesh_.to(peer).arm(peer, sending);
      wakeups->push_back({descriptor, events, 0});
    }
    try {
      push(peer);
      if (!pair.outgoing.empty() || expects_from(peer)) pull(peer);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::peer_lost) throw;
      pair.broken = true;  // The monitor knows why, and judges whoever still waits for it.
    }
    moved |= pair.traffic > before;
  }
  return moved;
}

void Sorter::push(int peer) {
  Pair& pair = pairs_[peer];
  auto frame = pair.outgoing.begin();
  for (; frame != pair.outgoing.end(); ++frame) {
    const size_t head = std::min(frame->moved, sizeof(Header));
    const size_t body = frame->moved - head;
    const size_t sent = mesh_.to(peer).send(
        peer, {reinterpret_cast<std::byte*>(&frame->header) + head, sizeof(Header) - head},
        {frame->item != nullptr ? frame->item->data + body : nullptr,
         frame->header.payload() - body});
    pair.traffic += sent;
    frame->moved += sent;
    if (frame->moved < sizeof(Header) + frame->header.payload()) break;
    if (frame->item != nullptr) frame->item->finish();
  }
  pair.outgoing.erase(pair.outgoing.begin(), frame);
}

void Sorter::pull(int peer) {
  Pair& pair = pairs_[peer];
  Frame& frame = pair.incoming;
  const auto receive = [&](std::byte* whole, size_t at, size_t size) {
    const size_t got = at < size ? mesh_.to(peer).receive(peer, whole + at, size - at) : 0;
    pair.traffic += got;
    frame.moved += got;
    return at + got == size;
  };
  if (frame.moved < sizeof(Header)) {
    if (!receive(reinterpret_cast<std::byte*>(&frame.header), frame.moved, sizeof(Header))) return;
    open_frame(peer);
  }
  if (receive(frame.item != nullptr ? frame.item->data : pair.unclaimed.data(),
              frame.moved - sizeof(Header), frame.header.payload())) {
    close_frame(peer);
  }
}

// Finds where the payload goes.
void Sorter::open_frame(int peer) {
  Pair& pair = pairs_[peer];
  Frame& frame = pair.incoming;
  if (frame.header.kind > Kind::data || frame.header.type > DataType::boolean ||
      (frame.header.kind == Kind::eager && frame.header.bytes > kEagerBytes)) {
    fail(ErrorCode::system, "rank {} sent a damaged header", peer);
  }
  if (frame.header.kind == Kind::data) {
    const auto entry = take_first(
        pair.accepted, [&](const auto& known) { return known.first == frame.header.id; });
    if (!entry || frame.header.bytes > entry->second->bytes)
      fail(ErrorCode::system, "rank {} sent data that was not asked for", peer);
    frame.item = entry->second;
  } else if (frame.header.kind == Kind::eager) {
    frame.item = claim_receive(peer, frame.header);
    if (frame.item != nullptr) return match(*frame.item, peer, frame.header);
    if (!spare_.empty()) {
      pair.unclaimed = std::move(spare_.back());
      spare_.pop_back();
    }
    pair.unclaimed.resize(frame.header.bytes);
  }
}

void Sorter::close_frame(int peer) {
  Pair& pair = pairs_[peer];
  const Frame frame = std::exchange(pair.incoming, {});
  if (frame.item != nullptr) return frame.item->finish();
  if (frame.header.kind != Kind::accept)
    return arrive({peer, frame.header, std::exchange(pair.unclaimed, {}), nullptr});
  const auto send =
      take_first(pair.offered, [&](const Item* item) { return item->id == frame.header.id; });
  if (!send) fail(ErrorCode::system, "rank {} accepted a message that was not offered", peer);
  pair.credit += frame.header.bytes;
  pair.outgoing.push_back({{Kind::data, (*send)->type, 0, 0, (*send)->bytes, (*send)->id}, *send});
}

void Sorter::clear() {
  pairs_.assign(pairs_.size(), {});
  receives_.clear();
  early_.clear();
}

}  // namespace tutti
