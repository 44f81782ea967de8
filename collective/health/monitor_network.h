#pragma once

// The network as the overlay sees it: sockets in the library, and a simulation in the tests.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tutti {

// Links between monitors, each a reliable stream of frames. Nothing here blocks.
//
// Between hosts, only the rank that dialled a link writes to it. The writer's socket thus never
// holds unread bytes, so when its process exits, TCP delivers all that was sent and then closes in
// order. With unread bytes the kernel would send a reset, which can discard the last frames.
class MonitorNetwork {
 public:
  using LinkId = uint64_t;

  struct Event {
    // The network may replace a silent link by itself: `broken` and `dialled` then come unasked.
    enum class Kind : uint8_t {
      dialled,      // `link` is up. Every dial ends in this, `refused` or `unreachable`.
      accepted,     // `rank` has dialled.
      refused,      // The rank's host answers, but the rank does not. `text` has details.
      unreachable,  // Its host has ignored a dial or a link for the keepalive timeout.
      frame,        // `text` has arrived on `link`.
      ended,        // `link` has closed in order, after all that was sent on it.
      broken,       // `link` has closed in any other way, so frames may be lost.
    };
    Kind kind;
    int rank;
    LinkId link = 0;
    std::string text{};
  };

  // Starts connecting to `rank`. The result comes as an event.
  virtual void dial(int rank) = 0;
  virtual void send(LinkId link, std::string_view frame) = 0;
  virtual void close(LinkId link) = 0;
  // Appends what has happened since the last call.
  virtual void collect(std::vector<Event>& events) = 0;

 protected:
  ~MonitorNetwork() = default;
};

}  // namespace tutti
