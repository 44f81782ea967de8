#include "collective/health/gossip.h"

#include <set>
#include <thread>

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
  // Descending, to dial every higher rank before waiting for a lower one.
  std::set<int, std::greater<>> neighbours;
  for (int distance = 1; distance < size; distance *= 2) {
    neighbours.insert({(rank_ + distance) % size, (rank_ + size - distance) % size});
  }
  const Deadline deadline = Clock::now() + timeout;
  for (const int peer : neighbours) {
    Descriptor socket;
    while (
        !(socket = switchboard.link(peer, kLine, on_this_host[peer] ? Switchboard::kLocal : 0))) {
      if (Clock::now() > deadline) {
        throw Error(ErrorCode::timeout,
                    fmt::format("rank {} came to the rendezvous, but did not connect within {}",
                                peer, describe(timeout)),
                    {peer});
      }
      std::this_thread::sleep_for(200us);
    }
    links_.push_back({peer, FramedSocket(std::move(socket), kLongestMessage)});
  }
}

Gossip::~Gossip() {
  const Deadline deadline = Clock::now() + 200ms;
  for (Link& link : links_) {
    while (!link.socket.flush() && Clock::now() < deadline) std::this_thread::sleep_for(1ms);
  }
}

void Gossip::spread(std::string_view message) {
  const std::string frame =
      encode(Envelope{static_cast<uint32_t>(rank_), ++heard_[rank_]}).append(message);
  for (Link& link : links_) link.socket.send(frame);
}

void Gossip::pump(const Listener& listener) {
  for (Link& link : links_) {
    link.socket.flush();
    while (const auto frame = link.socket.receive()) {
      const auto [origin, serial] = decode<Envelope>(*frame);
      if (serial <= heard_.at(origin)) continue;
      heard_[origin] = serial;
      for (Link& other : links_) {
        if (&other != &link) other.socket.send(*frame);
      }
      listener.hear(std::string_view(*frame).substr(sizeof(Envelope)));
    }
  }
  for (const Link& link : links_) {
    if (!link.socket.is_open()) listener.lose(link.rank);
  }
  std::erase_if(links_, [](const Link& link) { return !link.socket.is_open(); });
}

std::vector<pollfd> Gossip::interests() const {
  std::vector<pollfd> all;
  for (const Link& link : links_) all.push_back(link.socket.interest());
  return all;
}

}  // namespace tutti
