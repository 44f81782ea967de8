#pragma once

// A discrete-event simulation of the monitors' sockets, with delays, resets, partitions and stopped
// processes.

#include <functional>
#include <queue>
#include <random>

#include "collective/health/job_view.h"
#include "collective/health/monitor_network.h"

namespace tutti::test {

inline constexpr Deadline kNever = Deadline::max();

// The simulated clock. Runs actions in order of time, and on a tie in order of scheduling.
class EventQueue {
 public:
  Deadline now() const { return now_; }
  void at(Deadline time, std::function<void()> action);
  void after(Clock::duration time, std::function<void()> action) {
    at(now_ + time, std::move(action));
  }
  // Advances the clock to the next action, and runs it. Returns false if there is none.
  bool run_next();

 private:
  struct Entry {
    Deadline time;
    uint64_t order;
    std::function<void()> action;
    bool operator<(const Entry& other) const {
      return std::pair(time, order) > std::pair(other.time, other.order);
    }
  };
  std::vector<Entry> heap_;
  Deadline now_{};
  uint64_t count_ = 0;
};

class SimulatedNetwork {
 public:
  // One rank's interface to the network.
  class Port final : public MonitorNetwork {
   public:
    void dial(int peer) override { network_->dial(rank_, peer); }
    void send(LinkId link, std::string_view frame) override { network_->send(rank_, link, frame); }
    void close(LinkId link) override { network_->close_link(rank_, link); }
    void collect(std::vector<Event>& events) override { std::swap(events, inbox_); }

   private:
    friend class SimulatedNetwork;
    SimulatedNetwork* network_ = nullptr;
    int rank_ = 0;
    std::vector<Event> inbox_;
    std::vector<LinkId> links_;
    bool has_ended_ = false;
    Deadline stopped_until_{};
  };

  // `wake(rank)` is called when an event arrives for that rank. `silence` is the keepalive timeout.
  SimulatedNetwork(EventQueue& event_queue, std::mt19937_64& random, const JobLayout& layout,
                   milliseconds silence, std::function<void(int)> wake);

  Port& port(int rank) { return ports_[rank]; }
  void end_process(int rank);
  void stop_process(int rank, Deadline until);
  Deadline stopped_until(int rank) const { return ports_[rank].stopped_until_; }

  // Resets all the rank's links to other hosts. The two ends notice at different times.
  void reset_links(int rank);
  // Until `until`, each packet between hosts takes a random time of up to `extra`.
  void delay(Clock::duration extra, Deadline until);
  // Cuts `hosts` off from the rest. Packets are dropped or, with `refuses`, answered with resets,
  // as by a firewall.
  void partition(RankSet hosts, Deadline until, bool refuses);
  bool is_partitioned() const { return event_queue_.now() < healed_at_; }
  bool is_cut(int a, int b) const;
  uint64_t frames() const { return frames_; }

 private:
  using Event = MonitorNetwork::Event;
  using LinkId = MonitorNetwork::LinkId;
  struct Link {
    std::array<int, 2> ends;         // The one that dialled comes first.
    std::array<Deadline, 2> last{};  // When the latest packet reaches each end.
    std::array<Deadline, 2> lost_from{kNever,
                                      kNever};  // Frames sent to an end from then on are lost.
    std::array<bool, 2> is_open{true, true};
  };

  bool is_local(int a, int b) const { return layout_.hosts[a] == layout_.hosts[b]; }
  Deadline arrival(int from, int to);
  void deliver(int rank, Event event);
  void transmit(LinkId id, int to_end, Event::Kind kind, std::string text = {});
  void dial(int rank, int peer);
  void connect(int rank, int peer, Deadline give_up_at);
  void send(int rank, LinkId id, std::string_view frame);
  void close_link(int rank, LinkId id);
  void reset(LinkId id);

  EventQueue& event_queue_;
  std::mt19937_64& random_;
  const JobLayout& layout_;
  milliseconds silence_;
  std::function<void(int)> wake_;
  std::vector<Port> ports_;
  std::vector<Link> links_{1};  // 0 is no link.
  uint64_t frames_ = 0;

  Clock::duration extra_delay_{};
  Deadline delayed_until_{};
  RankSet cut_hosts_;
  Deadline cut_at_{};
  Deadline healed_at_{};
  bool refuses_ = false;
};

}  // namespace tutti::test
