#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "collective/health/notice.h"
#include "transport/sockets/switchboard.h"

namespace tutti {

// Carries a message from any rank to all. A rank dials those 1, 2, 4, ... places after it, and so
// has about 2 log N links. It also keeps one to the next rank that is left, so that no number of
// deaths cuts off the living. Not thread-safe.
class Gossip {
 public:
  struct Listener {
    // Returns what to do about a message. Throwing drops the link that it came by.
    std::function<std::function<void()>(std::string_view message)> parse;
    std::function<void(int rank, Fate fate, const std::string& cause)> lose;
  };

  // Returns once the ranks that it dials have answered, or cannot. `on_this_host` has an entry for
  // each rank.
  Gossip(Switchboard& switchboard, std::vector<bool> on_this_host, milliseconds silence,
         milliseconds timeout);
  // Gives the last messages a moment to leave.
  ~Gossip();

  // Each rank hears one origin's messages once and in order, after all that the origin had heard.
  void spread(std::string_view message);
  // Delivers, and passes on, what has arrived.
  void pump(const Listener& listener);
  // Takes new links, and dials the first rank after this one that is alive, unless they have one.
  void mend(const std::vector<Fate>& fates);
  // What to sleep on between pumps, and whether that should be brief.
  std::vector<pollfd> interests() const;
  bool is_busy() const { return !dials_.empty() || !losses_.empty(); }

 private:
  struct Neighbour {
    int rank;
    FramedSocket socket;
    milliseconds unanswered{};
  };
  struct Loss {
    int rank;
    Fate fate;
    std::string cause;
  };
  struct Envelope {
    uint32_t origin;
    uint32_t serial;
  };

  void dial(int rank);
  void make_links();
  void add_link(int rank, Connection connection);
  void take_pulses();
  void take(const Neighbour& from, std::string_view frame, const Listener& listener);
  void pass_on(std::string_view frame, const Neighbour* from);

  Switchboard& switchboard_;
  int rank_;
  std::vector<bool> on_this_host_;
  milliseconds silence_;
  std::vector<Neighbour> neighbours_;
  std::map<int, Dial> dials_;
  std::vector<Loss> losses_;        // Yet to be delivered.
  std::vector<uint32_t> heard_;     // The latest serial from each origin.
  std::deque<std::string> recent_;  // What a new link may have missed.
  size_t recent_bytes_ = 0;
  Deadline next_pulse_{};
};

}  // namespace tutti
