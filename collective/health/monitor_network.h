#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tutti {

// The connections between monitors: sockets, or a simulation in the tests. Nothing here blocks.
//
// Between hosts, only the rank that has dialled a link writes to it. So that end never holds unread
// bytes, and when its process ends, TCP delivers all that it sent and then closes in order. A reset
// says nothing of the kind.
class MonitorNetwork {
 public:
  using LinkId = uint64_t;

  struct Event {
    enum class Kind : uint8_t {
      dialled,      // `link` is up. Every dial ends in this, `refused` or `unreachable`.
      accepted,     // `rank` has dialled.
      refused,      // Its host answers, but it does not. `text` says more.
      unreachable,  // Its host has not answered a dial or a link for the silence limit.
      frame,        // `text` has arrived on `link`.
      ended,        // `link` has closed in order, after all that was sent on it.
      broken,       // It has closed in any other way.
    };
    Kind kind;
    int rank;
    LinkId link = 0;
    std::string text{};
  };

  virtual void dial(int rank) = 0;
  virtual void send(LinkId link, std::string_view frame) = 0;
  virtual void close(LinkId link) = 0;
  // Appends what has happened since the last call.
  virtual void collect(std::vector<Event>& events) = 0;

 protected:
  ~MonitorNetwork() = default;
};

}  // namespace tutti
