#pragma once

// Detects a TCP connection whose packets are all lost. The peer's kernel answers keepalives and
// window probes, so neither a stopped process nor a full receive window looks silent.
//
// There are two checks. The kernel closes an idle connection soon after the silence limit. It sends
// no keepalive while data is queued, so callers also ask `time_unanswered`. TCP_USER_TIMEOUT cannot
// replace that, since it also ends a connection whose receiver only does not read.

#include <string>

#include "core/clock.h"
#include "transport/sockets/descriptor.h"

namespace tutti {

// TUTTI_SILENCE, or the least that keepalives can measure: two lost ones, a second apart.
inline milliseconds silence_limit(milliseconds silence) {
  return std::max<milliseconds>(silence, 3s);
}

// Turns on keepalives. Does nothing if `silence` is zero.
void keep_alive(const Descriptor& socket, milliseconds silence);

// The time since the peer's last packet, if several probes or retransmissions are unanswered.
// Otherwise zero, as always on gVisor, which does not count them.
milliseconds time_unanswered(const Descriptor& socket);

// Whether a connection that ended with this errno was closed by the kernel for its silence.
bool is_silence(int error);

// Watches a connection on which a call waits.
class SilenceWatch {
 public:
  // May be called often: it only sometimes makes a system call.
  void check(const Descriptor& socket, milliseconds silence);
  bool is_silent() const { return is_silent_; }

 private:
  Deadline next_check_{};
  bool was_unanswered_ = false;  // At the last check.
  bool is_silent_ = false;
};

// Throws `peer_lost`. `link` is from `describe_link`.
[[noreturn]] void fail_silent_link(const std::string& link, milliseconds silence);

}  // namespace tutti
