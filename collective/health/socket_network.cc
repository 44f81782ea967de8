#include "collective/health/socket_network.h"

#include <thread>

#include "transport/sockets/keepalive.h"

namespace tutti {
namespace {

// Far above a full statement table. It bounds what a corrupt length can make a rank allocate.
constexpr size_t kMaxFrame = 32 * kMiB;
// How long a neighbour that does not read may delay this rank's exit.
constexpr auto kFinalFlushTime = 200ms;
// A check costs a system call for each link, and keepalives are at least a second apart.
constexpr auto kKeepaliveCheckPeriod = 200ms;
// The least that a failover gets, however long its link has been silent: time for a round trip.
constexpr auto kMinFailoverTime = 500ms;

}  // namespace

SocketNetwork::~SocketNetwork() {
  const Deadline deadline = Clock::now() + kFinalFlushTime;
  for (auto& [id, link] : links_) {
    while (!link.socket.flush() && Clock::now() < deadline) std::this_thread::sleep_for(1ms);
  }
}

void SocketNetwork::dial(int rank) {
  dials_[rank] =
      is_local(rank) ? std::nullopt : std::optional(connection_manager_.dial(rank, {}, 0));
  has_new_dials_ = true;
}

void SocketNetwork::send(LinkId link, std::string_view frame) {
  links_.at(link).socket.send(frame);
}

MonitorNetwork::Event SocketNetwork::add_link(Event::Kind kind, int rank, Connection connection) {
  std::string name = is_local(rank) ? "" : connection_manager_.describe_link(rank, connection);
  links_.emplace(++last_link_, Link{rank, FramedSocket(std::move(connection), kMaxFrame),
                                    std::move(name), kind == Event::Kind::dialled});
  return {kind, rank, last_link_};
}

// Returns whether the dial has finished, in success or failure.
bool SocketNetwork::advance_dial(int rank, std::optional<Connector>& dial,
                                 std::vector<Event>& events) try {
  Connection connection = dial ? connection_manager_.advance(*dial, rank)
                               : Connection(connection_manager_.try_dial_local(rank, {}));
  if (!connection) return false;
  events.push_back(add_link(Event::Kind::dialled, rank, std::move(connection)));
  return true;
} catch (const Error& error) {
  if (error.code() != ErrorCode::peer_lost) {
    connect_error_ = error;
    return false;
  }
  const bool was_refused = !dial || dial->was_refused();
  events.push_back({was_refused ? Event::Kind::refused : Event::Kind::unreachable, rank, 0,
                    dial ? message_of(error) : ""});
  return true;
}

void SocketNetwork::read_links(std::vector<Event>& events) {
  std::vector<pollfd> ready;
  for (const auto& [id, link] : links_) ready.push_back(link.socket.interest());
  const bool is_known = poll(ready.data(), ready.size(), 0) >= 0;
  auto next = ready.begin();
  for (auto entry = links_.begin(); entry != links_.end(); ++next) {
    auto& [id, link] = *entry;
    // A new link is read whatever poll says, since TLS may have buffered frames during its
    // handshake.
    if (std::exchange(link.is_new, false) || next->revents != 0 || !is_known) {
      link.socket.flush();
      while (auto frame = link.socket.receive())
        events.push_back({Event::Kind::frame, link.rank, id, std::move(*frame)});
    }
    if (!link.socket.is_open()) {
      if (link.socket.ended_in_silence()) start_failover(id, link, silence_limit(silence_));
      events.push_back(
          {link.socket.ended_in_order() ? Event::Kind::ended : Event::Kind::broken, link.rank, id});
    }
    entry = link.socket.is_open() ? std::next(entry) : links_.erase(entry);
  }
}

void SocketNetwork::check_keepalives() {
  if (Clock::now() < next_keepalive_check_) return;
  next_keepalive_check_ = Clock::now() + kKeepaliveCheckPeriod;
  for (auto& [id, link] : links_) {
    if (is_local(link.rank)) continue;
    const milliseconds unanswered = time_unanswered(link.socket.socket());
    if (unanswered >= silence_limit(silence_) / 2)
      start_failover(id, link, unanswered);
    else if (std::exchange(link.is_silent, false))
      failovers_.erase(link.rank);
  }
}

void SocketNetwork::start_failover(LinkId id, Link& link, milliseconds unanswered) {
  if (std::exchange(link.is_silent, true) || failovers_.contains(link.rank)) return;
  const milliseconds time = std::max(silence_limit(silence_) - unanswered, kMinFailoverTime);
  failovers_.emplace(link.rank, Failover{connection_manager_.dial_any(link.rank, {}), id, link.name,
                                         Clock::now() + time});
}

// A reset, since the peer takes an orderly end to mean that no frame follows, on any link.
void SocketNetwork::reset_dialled_links(int rank, std::vector<Event>& events) {
  std::erase_if(links_, [&](const auto& entry) {
    const auto& [id, link] = entry;
    if (link.rank != rank || !link.was_dialled) return false;
    const linger at_once{1, 0};
    setsockopt(link.socket.socket().get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    events.push_back({Event::Kind::broken, rank, id});
    return true;
  });
}

// Returns whether the failover has finished, in success or failure.
bool SocketNetwork::advance_failover(int rank, Failover& failover, std::vector<Event>& events) {
  Connector& connector = failover.connector;
  try {
    if (Connection connection = connection_manager_.advance(connector, rank)) {
      reset_dialled_links(rank, events);
      events.push_back(add_link(Event::Kind::dialled, rank, std::move(connection)));
      return true;
    }
    if (Clock::now() < failover.give_up_at || connector.has_reached_host()) return false;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::peer_lost) {
      connect_error_ = error;
      if (Clock::now() < failover.give_up_at) return false;
    }
  }
  if (connector.was_refused()) {
    events.push_back({Event::Kind::refused, rank});
    return true;
  }
  events.push_back(
      {Event::Kind::unreachable, rank, failover.link,
       fmt::format("its host has not answered rank {} of the job for {} (TUTTI_SILENCE), on {} or "
                   "any other",
                   connection_manager_.rank(), describe(silence_), failover.link_name)});
  return true;
}

void SocketNetwork::collect(std::vector<Event>& events) {
  connect_error_.reset();
  has_new_dials_ = false;
  try {
    for (auto& [rank, connection] : connection_manager_.answer_monitors())
      events.push_back(add_link(Event::Kind::accepted, rank, std::move(connection)));
  } catch (const Error& error) {
    connect_error_ = error;
  }
  // Read before dialling, so that a rank's last frames precede the refusal that shows its death.
  read_links(events);
  for (auto dial = dials_.begin(); dial != dials_.end();)
    dial = advance_dial(dial->first, dial->second, events) ? dials_.erase(dial) : std::next(dial);
  check_keepalives();
  for (auto entry = failovers_.begin(); entry != failovers_.end();) {
    const bool is_over = advance_failover(entry->first, entry->second, events);
    entry = is_over ? failovers_.erase(entry) : std::next(entry);
  }
}

void SocketNetwork::add_interests(std::vector<pollfd>& interests) const {
  for (const auto& [id, link] : links_) interests.push_back(link.socket.interest());
  for (const auto& [rank, dial] : dials_) {
    if (dial) dial->add_interests(interests);
  }
  for (const auto& [rank, failover] : failovers_) failover.connector.add_interests(interests);
  if (!connect_error_) connection_manager_.add_interests(interests);
}

}  // namespace tutti
