#pragma once

#include "cuda/device_queues.h"
#include "cuda/graphs/replay_counter.h"
#include "cuda/p2p/device_p2p.h"
#include "cuda/setup/device_setup.h"

namespace tutti::cuda {

// Finds each exchange, of messages or an alltoallv, its queues and its carrier: a route that has a
// way of its own for it, or else DeviceP2p. Messages may come before the set-up.
class Exchanges {
 public:
  Exchanges(HostComm& host_comm, P2pEngine& host_p2p, DeviceQueues& queues,
            ReplayCounter& replay_counter)
      : host_comm_(host_comm),
        host_p2p_(host_p2p),
        queues_(queues),
        replay_counter_(replay_counter),
        p2p_(host_comm, host_p2p, queues.context()) {}

  // Collective. Gives `device_setup` its route for messages, if it can have one.
  void set_up(const Call& call, DeviceSetup& device_setup);
  void stop() { p2p_.stop(); }

  void validate(const StreamInfo& where, std::span<const P2pOp> ops, ExchangeKind kind) const {
    p2p_.validate(where, ops, kind);
  }
  // `call` is empty for messages.
  Work submit(const StreamInfo& where, Call call, const Exchange& exchange, milliseconds timeout,
              bool is_blocking);

 private:
  // Null for DeviceP2p.
  DeviceRoute* route_of(const StreamInfo& where, ExchangeKind kind) const;
  DeviceQueue& find_queues(const Exchange& exchange, bool by_direction);
  P2pConnection::PeerAccess peer_access() const;
  void advise_to_prepare(std::span<const P2pOp> ops);

  HostComm& host_comm_;
  P2pEngine& host_p2p_;
  DeviceQueues& queues_;
  ReplayCounter& replay_counter_;
  DeviceP2p p2p_;
  const DeviceSetup* device_setup_ = nullptr;
  bool has_left_host_ = false;  // A message has, before the set-up.
  // Working space that only grows.
  std::vector<BufferUse> uses_;
  std::vector<DeviceQueue*> joined_;
};

}  // namespace tutti::cuda
