#include "collective/health/gossip.h"

#include <thread>

#include "core/backoff.h"
#include "core/types.h"
#include "core/wire.h"

namespace tutti {
namespace {
constexpr uint64_t kLine = 1;
constexpr size_t kLongestMessage = 4 * kMiB;
constexpr size_t kRecentBytes = 1 * kMiB;
constexpr const char* kEnded = "its process ended";
}  // namespace

Gossip::Gossip(Switchboard& switchboard, std::vector<bool> on_this_host, milliseconds silence,
               milliseconds timeout)
    : switchboard_(switchboard),
      rank_(switchboard.rank()),
      on_this_host_(std::move(on_this_host)),
      silence_(silence),
      heard_(on_this_host_.size()) {
  const int size = static_cast<int>(heard_.size());
  for (int distance = 1; distance < size; distance *= 2) dial((rank_ + distance) % size);
  const Deadline deadline = Clock::now() + timeout;
  for (Backoff backoff(true); !dials_.empty(); make_links()) {
    const int peer = dials_.begin()->first;
    if (Clock::now() > deadline) {
      throw Error(ErrorCode::timeout,
                  fmt::format("rank {} came to the rendezvous, but did not answer within {}", peer,
                              describe(timeout)),
                  {peer});
    }
    std::this_thread::sleep_for(backoff.next());
  }
}

Gossip::~Gossip() {
  const Deadline deadline = Clock::now() + 200ms;
  for (Neighbour& link : neighbours_) {
    while (!link.socket.flush() && Clock::now() < deadline) std::this_thread::sleep_for(1ms);
  }
}

void Gossip::dial(int rank) {
  if (!on_this_host_[rank]) {
    dials_.emplace(rank, switchboard_.dial(rank, kLine, 0));
    return;
  }
  try {
    add_link(rank, Connection(switchboard_.dial_local(rank, kLine)));
  } catch (const Error& error) {
    if (error.code() != ErrorCode::peer_lost) throw;
    losses_.push_back({rank, Fate::gone, kEnded});
  }
}

void Gossip::make_links() {
  for (auto next = dials_.begin(); next != dials_.end();) {
    auto& [rank, call] = *next;
    try {
      Connection connection = switchboard_.advance(call, rank);
      if (!connection) {
        ++next;
        continue;
      }
      add_link(rank, std::move(connection));
    } catch (const Error& error) {
      if (error.code() != ErrorCode::peer_lost) throw;
      losses_.push_back({rank, call.was_refused() ? Fate::gone : Fate::silent, message_of(error)});
    }
    next = dials_.erase(next);
  }
  for (auto& [rank, connection] : switchboard_.answer_all(kLine))
    add_link(rank, std::move(connection));
}

void Gossip::add_link(int rank, Connection connection) {
  keep_alive(connection.socket(), silence_);
  neighbours_.push_back({rank, FramedSocket(std::move(connection), kLongestMessage)});
  for (const std::string& frame : recent_) neighbours_.back().socket.send(frame);
}

void Gossip::mend(const std::vector<Fate>& fates) {
  make_links();
  const int size = static_cast<int>(fates.size());
  int next = (rank_ + 1) % size;
  while (next != rank_ && fates[next] != Fate::alive) next = (next + 1) % size;
  std::erase_if(dials_, [&](const auto& call) { return fates[call.first] != Fate::alive; });
  const auto is_next = [&](const Neighbour& link) { return link.rank == next; };
  if (next != rank_ && !is_busy() && std::none_of(neighbours_.begin(), neighbours_.end(), is_next))
    dial(next);
}

void Gossip::spread(std::string_view message) {
  pass_on(encode(Envelope{static_cast<uint32_t>(rank_), ++heard_[rank_]}).append(message), nullptr);
}

void Gossip::pass_on(std::string_view frame, const Neighbour* from) {
  for (Neighbour& link : neighbours_) {
    if (&link != from) link.socket.send(frame);
  }
  recent_bytes_ += recent_.emplace_back(frame).size();
  for (; recent_bytes_ > kRecentBytes; recent_.pop_front()) recent_bytes_ -= recent_.front().size();
}

void Gossip::take(const Neighbour& from, std::string_view frame, const Listener& listener) {
  const auto [origin, serial] = decode<Envelope>(frame);
  if (origin >= heard_.size()) fail(ErrorCode::system, "a message from no rank");
  if (serial <= heard_[origin]) return;
  const auto deliver = listener.parse(frame.substr(sizeof(Envelope)));
  heard_[origin] = serial;
  pass_on(frame, &from);
  deliver();
}

// A silent link stays open. If the network came back, closing it would look like this rank's death.
void Gossip::take_pulses() {
  if (Clock::now() < next_pulse_) return;
  next_pulse_ = Clock::now() + 200ms;
  for (Neighbour& link : neighbours_) {
    if (on_this_host_[link.rank] || link.unanswered >= silence_) continue;
    link.unanswered = time_unanswered(link.socket.socket());
    if (link.unanswered >= silence_) {
      losses_.push_back({link.rank, Fate::silent,
                         fmt::format("its host has not answered rank {} for {} (TUTTI_SILENCE)",
                                     rank_, describe(silence_))});
    }
  }
}

void Gossip::pump(const Listener& listener) {
  for (Neighbour& link : neighbours_) {
    link.socket.flush();
    try {
      while (const auto frame = link.socket.receive()) take(link, *frame, listener);
    } catch (const Error&) {
      link.socket.close();
    }
    if (link.socket.is_open()) continue;
    losses_.push_back(link.unanswered > 0ms
                          ? Loss{link.rank, Fate::silent, "its host stopped answering"}
                          : Loss{link.rank, Fate::gone, kEnded});
  }
  std::erase_if(neighbours_, [](const Neighbour& link) { return !link.socket.is_open(); });
  take_pulses();
  for (const Loss& loss : std::exchange(losses_, {}))
    listener.lose(loss.rank, loss.fate, loss.cause);
}

std::vector<pollfd> Gossip::interests() const {
  std::vector<pollfd> all;
  for (const Neighbour& link : neighbours_) all.push_back(link.socket.interest());
  return all;
}

}  // namespace tutti
