#pragma once

#include <functional>
#include <string>
#include <vector>

#include "transport/sockets/switchboard.h"

namespace tutti {

// Carries a message from any rank to all, over links to the ranks 1, 2, 4, ... places away. So a
// rank has about 2 log N links, and the dead do not cut off the living. Not thread-safe.
class Gossip {
 public:
  struct Listener {
    // Returns what to do about a message. Throwing drops the link that it came by.
    std::function<std::function<void()>(std::string_view message)> parse;
    std::function<void(int neighbour)> lose;
  };

  // Returns once all links are up. `on_this_host` has an entry for each rank.
  Gossip(Switchboard& switchboard, const std::vector<bool>& on_this_host, milliseconds timeout);
  // Gives the last messages a moment to leave.
  ~Gossip();

  // Each rank hears one origin's messages once and in order, after all that the origin had heard.
  void spread(std::string_view message);
  // Delivers, and passes on, what has arrived.
  void pump(const Listener& listener);
  // What to sleep on between pumps.
  std::vector<pollfd> interests() const;

 private:
  struct Neighbour {
    int rank;
    FramedSocket socket;
  };
  struct Envelope {
    uint32_t origin;
    uint32_t serial;
  };

  void take(const Neighbour& from, std::string_view frame, const Listener& listener);

  int rank_;
  std::vector<Neighbour> neighbours_;
  std::vector<uint32_t> heard_;  // The latest serial from each origin.
};

}  // namespace tutti
