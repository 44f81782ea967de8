#pragma once

#include "cuda/p2p/replayed_messages.h"
#include "cuda/p2p/sendrecv_builder.h"

namespace tutti::cuda {

// Sends and receives on device memory, which involve only the two ranks of a pair. One sendrecv
// kernel carries all messages of an exchange whose connections allow it. The rest go through copy
// FIFOs, which need only copies and stream waits, and so serve every layout.
class DeviceP2p {
 public:
  DeviceP2p(HostComm& host_comm, P2pEngine& host_p2p, QueueContext& context)
      : host_comm_(host_comm),
        host_p2p_(host_p2p),
        context_(context),
        replayed_(*host_comm.health(), host_p2p) {}
  ~DeviceP2p() { stop(); }

  // Ends the proxy thread, once it has sent the chunks that it holds.
  void stop();
  // Refuses what cannot be queued.
  void validate(const StreamInfo& where, std::span<const P2pOp> ops, ExchangeKind kind) const;
  // Connects to each new peer, and blocks until that peer does the same.
  void connect(const StreamInfo& where, std::span<const P2pOp> ops, milliseconds timeout,
               P2pConnection::PeerAccess peer_access);
  void enqueue(const Exchange& exchange, int device, milliseconds timeout,
               const StreamOp& stream_op);
  bool has_connections() const { return !connections_.empty(); }
  // Only this rank's messages to itself, where a route carries the others.
  void queue_own_messages(std::span<const P2pOp> ops, cudaStream_t stream) const;
  // Of the exchange that was queued last.
  void log_dispatches(DispatchLog& log, const Call& call) const;

 private:
  // How far the messages of one copy FIFO are queued: up to byte `at` of message `op`.
  struct CopyCursor {
    int peer;
    bool sending;
    size_t op;
    size_t at;
    cudaStream_t stream;
    std::optional<CopyFifoEnd> replayed{};  // In a graph, it takes the connection's place.
  };

  template <class Visit>
  void for_each_own_pair(std::span<const P2pOp> ops, Visit visit) const;
  void split_by_direction(std::span<const P2pOp> ops, const StreamOp& stream_op);
  void queue_round_robin(const Exchange& exchange, Waiter& waiter);
  void queue_chunk(std::span<const P2pOp> ops, CopyCursor& cursor);
  void run_proxies();

  HostComm& host_comm_;
  P2pEngine& host_p2p_;
  QueueContext& context_;
  ReplayedMessages replayed_;
  // By device, peer and direction, and whether for captures.
  std::map<std::tuple<int, int, bool, bool>, Stream> streams_;
  std::vector<CopyCursor> cursors_;
  SendRecvBuilder builder_;

  std::mutex mutex_;  // Between additions to `connections_` and the proxy thread.
  std::map<int, std::unique_ptr<P2pConnection>> connections_;
  std::atomic<bool> stopping_{false};
  std::thread proxy_thread_;
};

}  // namespace tutti::cuda
