#include "collective/health/gossip.h"

#include <map>
#include <thread>

#include "core/backoff.h"
#include "core/types.h"
#include "core/wire.h"

namespace tutti {
namespace {
constexpr uint64_t kLine = 1;
constexpr size_t kLongestMessage = 4 * kMiB;
}  // namespace

Gossip::Gossip(Switchboard& switchboard, const std::vector<bool>& on_this_host,
               milliseconds timeout)
    : rank_(switchboard.rank()), heard_(on_this_host.size()) {
  const int size = static_cast<int>(on_this_host.size());
  std::map<int, Link> awaited;
  for (int distance = 1; distance < size; distance *= 2) {
    for (const int peer : {(rank_ + distance) % size, (rank_ + size - distance) % size})
      awaited.try_emplace(peer, switchboard, peer, kLine, on_this_host[peer] ? Link::kLocal : 0);
  }
  const Deadline deadline = Clock::now() + timeout;
  for (Backoff backoff(true); !awaited.empty(); std::this_thread::sleep_for(backoff.next())) {
    for (auto next = awaited.begin(); next != awaited.end();) {
      const auto link = next++;
      if (Connection connection = link->second.advance()) {
        neighbours_.push_back({link->first, FramedSocket(std::move(connection), kLongestMessage)});
        awaited.erase(link);
      }
    }
    if (awaited.empty() || Clock::now() < deadline) continue;
    const int peer = awaited.begin()->first;
    throw Error(ErrorCode::timeout,
                fmt::format("rank {} came to the rendezvous, but did not connect within {}", peer,
                            describe(timeout)),
                {peer});
  }
}

Gossip::~Gossip() {
  const Deadline deadline = Clock::now() + 200ms;
  for (Neighbour& link : neighbours_) {
    while (!link.socket.flush() && Clock::now() < deadline) std::this_thread::sleep_for(1ms);
  }
}

void Gossip::spread(std::string_view message) {
  const std::string frame =
      encode(Envelope{static_cast<uint32_t>(rank_), ++heard_[rank_]}).append(message);
  for (Neighbour& link : neighbours_) link.socket.send(frame);
}

void Gossip::take(const Neighbour& from, std::string_view frame, const Listener& listener) {
  const auto [origin, serial] = decode<Envelope>(frame);
  if (origin >= heard_.size()) fail(ErrorCode::system, "a message from no rank");
  if (serial <= heard_[origin]) return;
  const auto deliver = listener.parse(frame.substr(sizeof(Envelope)));
  heard_[origin] = serial;
  for (Neighbour& other : neighbours_) {
    if (&other != &from) other.socket.send(frame);
  }
  deliver();
}

void Gossip::pump(const Listener& listener) {
  for (Neighbour& link : neighbours_) {
    link.socket.flush();
    try {
      while (const auto frame = link.socket.receive()) take(link, *frame, listener);
    } catch (const Error&) {
      link.socket.close();
    }
  }
  for (const Neighbour& link : neighbours_) {
    if (!link.socket.is_open()) listener.lose(link.rank);
  }
  std::erase_if(neighbours_, [](const Neighbour& link) { return !link.socket.is_open(); });
}

std::vector<pollfd> Gossip::interests() const {
  std::vector<pollfd> all;
  for (const Neighbour& link : neighbours_) all.push_back(link.socket.interest());
  return all;
}

}  // namespace tutti
