#pragma once

#include <cstdint>

#include <tutti/transport.h>

namespace tutti {

// What may still arrive from a rank that has left.
enum class InFlight : uint8_t {
  none,       // All that it sent can be read at once.
  until_end,  // There is a stream, which says when it has ended.
  unknown,    // The program's own transport carries it.
};

// One of tutti's transports between hosts.
class RemoteTransport : public Transport {
 public:
  // Whether the peer has begun a stream, on which bytes may be under way.
  virtual bool has_stream(int peer) = 0;
};

}  // namespace tutti
