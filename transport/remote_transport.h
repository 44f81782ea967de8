#pragma once

// The interface of the built-in transports between hosts. It adds to Transport what the monitor
// needs to decide whether a rank that has exited is the reason for a stall.

#include <cstdint>

#include <tutti/transport.h>

#include "transport/zero_copy_transport.h"

namespace tutti {

// Whether bytes may still arrive from a rank that has exited.
enum class InFlight : uint8_t {
  none,       // No: all that it sent is already readable.
  until_end,  // Yes, until the stream from it reports its end.
  unknown,    // The user's own transport carries them, and cannot be asked.
};

class RemoteTransport : public Transport {
 public:
  // Whether a connection with the peer exists or is arriving, so that bytes may be in flight.
  virtual bool has_stream(int peer) = 0;
  // Null if this transport has only streams.
  virtual ZeroCopyTransport* zero_copy() { return nullptr; }
};

}  // namespace tutti
