#include "tests/simulation/simulated_network.h"

#include <gtest/gtest.h>

namespace tutti::test {
namespace {

// Each of these delays is random, up to the given time.
constexpr auto kMaxLocalLatency = 100us;
constexpr auto kMaxRemoteLatency = 500us;
constexpr auto kMaxRetransmitDelay = 200ms;  // After an outage, until TCP tries again.
constexpr int kMaxResetDelayMs = 60;       // More than a tick, so the ends notice in either order.
constexpr int kMaxKeepaliveDelayMs = 200;  // The period of SocketNetwork's keepalive check.
// How long after the keepalive timeout the kernel closes a silent link.
constexpr auto kKernelGivesUpAfter = 2s;
// How often a dial is retried while its handshake cannot finish.
constexpr auto kHandshakeRetry = 500ms;

}  // namespace

void EventQueue::at(Deadline time, std::function<void()> action) {
  if (time == kNever) return;
  heap_.push_back({std::max(time, now_), ++count_, std::move(action)});
  std::push_heap(heap_.begin(), heap_.end());
}

bool EventQueue::run_next() {
  if (heap_.empty()) return false;
  std::pop_heap(heap_.begin(), heap_.end());
  const Entry entry = std::move(heap_.back());
  heap_.pop_back();
  now_ = entry.time;
  entry.action();
  return true;
}

SimulatedNetwork::SimulatedNetwork(EventQueue& event_queue, std::mt19937_64& random,
                                   const JobLayout& layout, milliseconds silence,
                                   std::function<void(int)> wake)
    : event_queue_(event_queue),
      random_(random),
      layout_(layout),
      silence_(silence),
      wake_(std::move(wake)),
      ports_(layout.hosts.size()) {
  for (int rank = 0; rank < std::ssize(ports_); ++rank) {
    ports_[rank].network_ = this;
    ports_[rank].rank_ = rank;
  }
}

bool SimulatedNetwork::is_cut(int a, int b) const {
  return is_partitioned() &&
         cut_hosts_.contains(layout_.hosts[a]) != cut_hosts_.contains(layout_.hosts[b]);
}

// When a packet that is sent now arrives.
Deadline SimulatedNetwork::arrival(int from, int to) {
  const auto up_to = [&](Clock::duration limit) {
    return limit * static_cast<int>(random_() % 1000) / 1000;
  };
  if (is_local(from, to)) return event_queue_.now() + up_to(kMaxLocalLatency);
  if (is_cut(from, to))
    return healed_at_ == kNever ? kNever : healed_at_ + up_to(kMaxRetransmitDelay);
  return event_queue_.now() +
         up_to(event_queue_.now() < delayed_until_ ? extra_delay_ : kMaxRemoteLatency);
}

void SimulatedNetwork::deliver(int rank, Event event) {
  if (ports_[rank].has_ended_) return;
  ports_[rank].inbox_.push_back(std::move(event));
  wake_(rank);
}

void SimulatedNetwork::transmit(LinkId id, int to_end, Event::Kind kind, std::string text) {
  Link& link = links_[id];
  const int from = link.ends[1 - to_end];
  link.last[to_end] = std::max(link.last[to_end], arrival(from, link.ends[to_end]));
  event_queue_.at(link.last[to_end], [=, this, sent = event_queue_.now(),
                                      text = std::move(text)]() mutable {
    Link& same = links_[id];
    if (!same.is_open[to_end] || (sent >= same.lost_from[to_end] && kind != Event::Kind::broken))
      return;
    same.is_open[to_end] = kind == Event::Kind::frame;
    deliver(same.ends[to_end], {kind, from, id, std::move(text)});
  });
}

void SimulatedNetwork::dial(int rank, int peer) {
  connect(rank, peer, event_queue_.now() + silence_);
}

void SimulatedNetwork::connect(int rank, int peer, Deadline give_up_at) {
  const bool is_refused = is_cut(rank, peer) && refuses_;
  const Deadline time = is_refused ? event_queue_.now() + 1ms : arrival(rank, peer);
  if (time > give_up_at && is_cut(rank, peer) && !is_refused)
    return event_queue_.at(give_up_at, [=, this] {
      deliver(rank, {Event::Kind::unreachable, peer, 0, "silent"});
    });
  event_queue_.at(time, [=, this] {
    if (ports_[rank].has_ended_) return;
    if (is_refused || ports_[peer].has_ended_) return deliver(rank, {Event::Kind::refused, peer});
    // Between hosts there is a handshake, for which both processes must be running.
    const Deadline both_run = std::max(stopped_until(rank), stopped_until(peer));
    if (is_cut(rank, peer) || (!is_local(rank, peer) && both_run > event_queue_.now())) {
      return event_queue_.at(std::min(both_run, event_queue_.now() + kHandshakeRetry),
                             [=, this] { connect(rank, peer, event_queue_.now() + silence_); });
    }
    const LinkId id = links_.size();
    links_.push_back({{rank, peer}});
    ports_[rank].links_.push_back(id);
    ports_[peer].links_.push_back(id);
    deliver(rank, {Event::Kind::dialled, peer, id});
    deliver(peer, {Event::Kind::accepted, rank, id});
  });
}

void SimulatedNetwork::send(int rank, LinkId id, std::string_view frame) {
  const auto [dialler, acceptor] = links_[id].ends;
  EXPECT_TRUE(rank == dialler || is_local(dialler, acceptor)) << "only the dialler may write";
  ++frames_;
  transmit(id, rank == dialler ? 1 : 0, Event::Kind::frame, std::string(frame));
}

void SimulatedNetwork::close_link(int rank, LinkId id) {
  Link& link = links_[id];
  const int other = link.ends[0] == rank ? 1 : 0;
  if (!std::exchange(link.is_open[1 - other], false)) return;
  // The end that reads may have unread bytes, and then resets. The one that writes closes in order,
  // unless its kernel gives up during an outage.
  bool in_order = other == 1 || is_local(link.ends[0], link.ends[1]) || random_() % 2 == 0;
  if (is_cut(link.ends[0], link.ends[1]) && random_() % 2 == 0) {
    link.lost_from[other] = std::min(link.lost_from[other], cut_at_);
    in_order = false;
  }
  transmit(id, other, in_order ? Event::Kind::ended : Event::Kind::broken);
}

void SimulatedNetwork::end_process(int rank) {
  ports_[rank].has_ended_ = true;
  for (const LinkId id : ports_[rank].links_) close_link(rank, id);
}

void SimulatedNetwork::stop_process(int rank, Deadline until) {
  ports_[rank].stopped_until_ = std::max(ports_[rank].stopped_until_, until);
}

void SimulatedNetwork::reset(LinkId id) {
  for (const int end : {0, 1}) {
    links_[id].lost_from[end] = {};
    event_queue_.after(1ms * static_cast<int>(random_() % kMaxResetDelayMs), [=, this] {
      if (std::exchange(links_[id].is_open[end], false))
        deliver(links_[id].ends[end], {Event::Kind::broken, links_[id].ends[1 - end], id});
    });
  }
}

void SimulatedNetwork::reset_links(int rank) {
  for (const LinkId id : ports_[rank].links_) {
    if (!is_local(links_[id].ends[0], links_[id].ends[1])) reset(id);
  }
}

void SimulatedNetwork::delay(Clock::duration extra, Deadline until) {
  extra_delay_ = extra;
  delayed_until_ = until;
}

void SimulatedNetwork::partition(RankSet hosts, Deadline until, bool refuses) {
  cut_hosts_ = std::move(hosts);
  cut_at_ = event_queue_.now();
  healed_at_ = until;
  refuses_ = refuses;
  for (LinkId id = 1; id < links_.size(); ++id) {
    if (!is_cut(links_[id].ends[0], links_[id].ends[1])) continue;
    if (refuses) reset(id);
    for (const int end : {0, 1}) {
      const Deadline noticed =
          event_queue_.now() + silence_ + 1ms * static_cast<int>(random_() % kMaxKeepaliveDelayMs);
      if (refuses || noticed >= until) continue;
      event_queue_.at(noticed, [=, this] {
        const Link& link = links_[id];
        if (link.is_open[end])
          deliver(link.ends[end], {Event::Kind::unreachable, link.ends[1 - end], id, "silent"});
      });
    }
    const Deadline closed = event_queue_.now() + silence_ + kKernelGivesUpAfter;
    if (!refuses && closed < until) event_queue_.at(closed, [=, this] { reset(id); });
  }
}

}  // namespace tutti::test
