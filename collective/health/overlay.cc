#include "collective/health/overlay.h"

namespace tutti {
namespace {

// Flow control: after this many bytes a rank waits for an acknowledgement, which bounds what piles
// up for a stopped neighbour. The amount fits in any socket buffer, given that each frame counts as
// at least kMinFrameCost for the kernel's overhead.
constexpr size_t kMaxUnacknowledged = 16 * kKiB;
constexpr size_t kMinFrameCost = 512;
// Keeps a link that breaks at once from being redialled in a busy loop.
constexpr auto kTimeBetweenDials = 5ms;
// Limits on `add_extra_links`, in total and per call, since each link holds a descriptor.
constexpr int kMaxExtraLinks = 32;
constexpr int kExtraLinksAtOnce = 8;
// The batching delay is a millisecond for every so many ranks, so small jobs have none. Its cap
// keeps it below the response timeout.
constexpr int kRanksPerBatchMs = 32;
constexpr auto kMaxBatchDelay = 100ms;

// A frame is this header and, if it has a body, a count, that many Statements, and any Reports.
struct FrameHeader {
  bool acknowledges = false;
  bool has_body = false;
  bool requests_acknowledgement = false;  // No further body comes until it is acknowledged.

  template <class Archive>
  void fields(Archive& archive) {
    archive(acknowledges, has_body, requests_acknowledgement);
  }
};

// Statements of many ranks merge while a frame is delayed, so a rank sends far fewer frames than
// there are ranks.
milliseconds time_between_frames(int job_size) {
  return std::min(1ms * (job_size / kRanksPerBatchMs), kMaxBatchDelay);
}

}  // namespace

Overlay::Overlay(const JobView& job, MonitorNetwork& network, StatementTable& table,
                 Publisher& publisher)
    : job_(job),
      network_(network),
      table_(table),
      publisher_(publisher),
      successor_((job.rank + 1) % job.size()) {
  for (int distance = 1; distance < job.size(); distance *= 2)
    want((job.rank + distance) % job.size());
}

std::optional<int> Overlay::find_missing_neighbour() const {
  for (int distance = 1; distance < job_.size(); distance *= 2) {
    for (const int offset : {distance, job_.size() - distance}) {
      const int rank = (job_.rank + offset) % job_.size();
      const auto peer = peers_.find(rank);
      if (peer == peers_.end() || !peer->second.has_sent_frame || !peer->second.out) return rank;
    }
  }
  return std::nullopt;
}

void Overlay::add_extra_links(const RankSet& ranks) {
  const int limit = std::min(extra_links_ + kExtraLinksAtOnce, kMaxExtraLinks);
  for (const int rank : ranks.list()) {
    if (extra_links_ == limit) return;
    if (rank == job_.rank || peers_.contains(rank)) continue;
    want(rank);
    ++extra_links_;
  }
}

void Overlay::receive(Deadline now) {
  events_.clear();
  network_.collect(events_);
  for (const Event& event : events_) handle(event, now);
}

void Overlay::handle(const Event& event, Deadline now) {
  const auto link = links_.find(event.link);
  switch (event.kind) {
    case Event::Kind::dialled:
    case Event::Kind::accepted:
      return add_link(event);
    case Event::Kind::refused: {
      Peer& peer = peers_[event.rank];
      peer.is_dialling = false;
      // A refusal at start-up is more likely a firewall than a death, so keep the details for the
      // user.
      const bool is_start = !peer.has_sent_frame && job_.lost.empty();
      return publisher_.publish(
          {{0, Topic::dead, is_start ? 1U : 0U}, {event.rank}, is_start ? event.text : ""});
    }
    case Event::Kind::unreachable: {
      // Keepalives test the host, so all the ranks on that host become unreachable together.
      if (link == links_.end()) peers_[event.rank].is_dialling = false;
      if (job_.lost.contains(event.rank)) return;
      const std::vector<int>& hosts = job_.layout->hosts;
      RankSet host;
      for (int rank = 0; rank < job_.size(); ++rank) {
        if (hosts[rank] == hosts[event.rank]) host.insert(rank);
      }
      return publisher_.publish(
          {{0, Topic::unreachable, static_cast<uint64_t>(hosts[job_.rank])}, host, event.text});
    }
    case Event::Kind::frame:
      try {
        if (link != links_.end()) read_frame(link->second, event.text, now);
      } catch (const Error&) {
        network_.close(event.link);
        drop_link(event.link, false);
      }
      return;
    default:
      if (link != links_.end()) drop_link(event.link, event.kind == Event::Kind::ended);
  }
}

void Overlay::add_link(const Event& event) {
  const bool was_dialled = event.kind == Event::Kind::dialled;
  const bool is_writable = was_dialled || job_.shares_host(event.rank);
  links_[event.link] = {event.rank, is_writable};
  Peer& peer = peers_[event.rank];
  peer.is_wanted = true;
  if (was_dialled) peer.is_dialling = false;
  if (is_writable && !peer.out) set_out_link(peer, event.link);
  peer.awaits_dial = !peer.out;
}

void Overlay::set_out_link(Peer& peer, LinkId link) {
  peer.out = link;
  peer.sent_version = 0;
  peer.unacknowledged = 0;
  // An acknowledgement may have been lost with the last link.
  peer.owes_frame = peer.owes_acknowledgement = true;
}

void Overlay::drop_link(LinkId link, bool in_order) {
  const Link dropped = links_.extract(link).mapped();
  Peer& peer = peers_[dropped.rank];
  peer.closed_cleanly |= in_order && dropped.is_up_to_date;
  if (peer.out != link) return;
  peer.out.reset();
  for (const auto& [id, other] : links_) {
    if (other.rank == dropped.rank && other.is_writable) set_out_link(peer, id);
  }
}

void Overlay::read_frame(Link& link, std::string_view frame, Deadline now) {
  Peer& peer = peers_[link.rank];
  Reader reader(frame);
  const auto header = reader.read<FrameHeader>();
  if (header.acknowledges && peer.unacknowledged >= kMaxUnacknowledged) {
    peer.unacknowledged = 0;
    peer.owes_frame = true;  // If only to say that nothing was held back.
  }
  if (!header.has_body) return;
  for (auto count = reader.read<uint32_t>(); count > 0; --count) {
    reader(incoming_);
    table_.merge(incoming_, link.rank, now);
  }
  while (!reader.is_at_end()) forward_reports(reader.read<Reports>());
  peer.has_sent_frame = true;
  peer.closed_cleanly = false;
  peer.owes_acknowledgement |= header.requests_acknowledgement;
  link.is_up_to_date = !header.requests_acknowledgement;
}

// The next hop towards the root. Empty if the round has expired, or a lower rank has taken it over.
std::optional<int> Overlay::parent_for(const Reports& reports) const {
  const StatementTable::Entry* round = table_.find(reports.round);
  if (round == nullptr || round->statement.priority != reports.root) return std::nullopt;
  return round->source;
}

void Overlay::forward_reports(Reports reports) {
  const std::optional<int> parent = parent_for(reports);
  if (!parent || ++reports.hops == UINT8_MAX) return;
  if (*parent == job_.rank) return root_reports_.push_back(std::move(reports));
  Reports& waiting = outgoing_reports_[reports.round];
  if (waiting.bundles.empty() || waiting.root != reports.root)
    waiting = std::move(reports);
  else
    waiting.add(std::move(reports));
}

// Publishes proofs of death, and dials each wanted peer that has no link to write to.
void Overlay::reconnect(Deadline now) {
  while (successor_ != job_.rank && job_.lost.contains(successor_))
    successor_ = (successor_ + 1) % job_.size();
  if (successor_ != job_.rank) want(successor_);

  next_dial_.reset();
  for (auto& [rank, peer] : peers_) {
    const bool is_dead = job_.dead.contains(rank);
    if (is_dead && std::exchange(peer.closed_cleanly, false))
      publisher_.publish({{0, Topic::proven_dead}, {rank}});
    if (peer.out || peer.is_dialling || !peer.is_wanted || is_dead ||
        (job_.unreachable.contains(rank) && !peer.awaits_dial))
      continue;
    if (now < peer.next_dial) {
      next_dial_ = peer.next_dial;
      continue;
    }
    peer.is_dialling = true;
    peer.awaits_dial = false;
    peer.next_dial = now + kTimeBetweenDials;
    network_.dial(rank);
  }
}

void Overlay::send(Deadline now, bool urgent) {
  reconnect(now);
  std::erase_if(outgoing_reports_, [&](const auto& entry) { return !parent_for(entry.second); });
  is_batching_ = false;
  const bool is_due = urgent || now >= next_send_;
  // Encoded changes by starting version. Most peers are at the same version, and share one
  // encoding.
  std::map<uint64_t, std::string> changes_since;
  for (auto& [rank, peer] : peers_) {
    if (!peer.out) continue;
    const bool has_room = peer.unacknowledged < kMaxUnacknowledged;
    const bool has_updates =
        peer.sent_version < table_.version() ||
        std::any_of(outgoing_reports_.begin(), outgoing_reports_.end(),
                    [&, to = rank](const auto& entry) { return parent_for(entry.second) == to; });
    if (has_room && (peer.owes_frame || (has_updates && is_due))) {
      send_frame(rank, peer, changes_since);
      if (is_due) next_send_ = now + time_between_frames(job_.size());
      continue;
    }
    is_batching_ |= has_room && has_updates;
    if (std::exchange(peer.owes_acknowledgement, false))
      network_.send(*peer.out, encode(FrameHeader{true}));
  }
}

void Overlay::send_frame(int rank, Peer& peer, std::map<uint64_t, std::string>& changes_since) {
  std::string& changes = changes_since[peer.sent_version];
  if (changes.empty()) {
    Writer writer;
    table_.write_since(peer.sent_version, writer);
    changes = writer.take();
  }
  std::string reports;
  std::erase_if(outgoing_reports_, [&](const auto& entry) {
    if (parent_for(entry.second) != rank) return false;
    reports += encode(entry.second);
    return true;
  });
  peer.sent_version = table_.version();
  peer.owes_frame = false;
  peer.unacknowledged += std::max(changes.size() + reports.size(), kMinFrameCost);
  std::string frame = encode(FrameHeader{std::exchange(peer.owes_acknowledgement, false), true,
                                         peer.unacknowledged >= kMaxUnacknowledged});
  network_.send(peer.out.value(), frame.append(changes).append(reports));
}

std::optional<Deadline> Overlay::next_due() const {
  if (!is_batching_) return next_dial_;
  return std::min(next_send_, next_dial_.value_or(next_send_));
}

}  // namespace tutti
