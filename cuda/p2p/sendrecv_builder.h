#pragma once

#include "cuda/p2p/connection.h"

namespace tutti::cuda {

// Collects the messages of an exchange that one kernel carries.
class SendRecvBuilder {
 public:
  void clear();
  bool empty() const { return args_.direction_count == 0; }
  RouteKind route() const {
    return peer_work_[0].connection->is_in_host_memory() ? RouteKind::pinned : RouteKind::peer;
  }
  unsigned blocks() const { return static_cast<unsigned>(blocks_); }
  // Takes all ops with the peer and direction of the first. Sends come before receives.
  void add_direction(P2pConnection& connection, std::span<const P2pOp> ops);
  // Takes a message to this rank itself, unless there is no kernel or it already has one.
  bool add_own(const P2pOp& send, const P2pOp& receive);

  void launch(const KernelContext& context, cudaStream_t stream);
  // A thread on the same GPU (see same_gpu_threads.h) that has yet to queue what the kernel waits
  // for.
  std::optional<int> find_late_peer() const;

 private:
  struct PeerWork {
    P2pConnection* connection;
    int peer;
    uint64_t chunks;  // Of channel 0, which has the most.
  };

  SendRecvArgs args_{};
  std::array<PeerWork, SendRecvArgs::kMaxDirections> peer_work_{};
  std::array<MessageDesc, kMaxMessages> messages_{};
  uint16_t count_ = 0;
  size_t blocks_ = 1;
};

}  // namespace tutti::cuda
