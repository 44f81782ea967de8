#pragma once

#include <deque>

#include "collective/p2p/p2p_engine.h"

namespace tutti::cuda {

// NCCL pairs sends and receives by their order alone. So for each of its messages, a host message
// carries the envelope, which is the count, type and tag, and the receiver compares it with its
// own.
class Envelopes {
 public:
  // Keeps the envelopes of an exchange's messages to and from other ranks.
  void push(std::span<const P2pOp> ops, int rank);
  // On any one thread: sends and compares those of the oldest exchange. Throws `mismatch`.
  void compare(P2pEngine& host_p2p, const Call& call, int rank);

 private:
  std::mutex mutex_;
  std::deque<std::vector<P2pOp>> exchanges_;
};

}  // namespace tutti::cuda
