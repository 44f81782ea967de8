#pragma once

#include "cuda/p2p/sendrecv_builder.h"

namespace tutti::cuda {

// Sends and receives on device memory, which involve only the two ranks of a pair. One kernel
// carries what it can. The rest are copies and stream waits, which serve every layout.
class DeviceP2p {
 public:
  DeviceP2p(HostComm& host_comm, P2pEngine& host_p2p, DeviceQueue& queue)
      : host_comm_(host_comm), host_p2p_(host_p2p), queue_(queue) {}
  ~DeviceP2p() { stop(); }

  // Ends the relay, once it has passed on what it holds.
  void stop();
  // Refuses what cannot be queued.
  void validate(std::span<const P2pOp> ops, int device) const;
  // Blocks until each new peer comes.
  void connect(std::span<const P2pOp> ops, int device, milliseconds timeout);
  void enqueue(std::span<const P2pOp> ops, int device, milliseconds timeout,
               const StreamOp& stream_op);

 private:
  // The parcels for one pipe, and how far they are queued.
  struct CopyCursor {
    int peer;
    bool sending;
    size_t op;
    size_t at;
    cudaStream_t stream;
  };

  template <class Visit>
  void for_each_own_pair(std::span<const P2pOp> ops, Visit visit) const;
  void sort(std::span<const P2pOp> ops, cudaStream_t stream);
  void queue_round_robin(std::span<const P2pOp> ops, Waiter& waiter);
  void queue_chunk(std::span<const P2pOp> ops, CopyCursor& cursor);
  void proxy();

  HostComm& host_comm_;
  P2pEngine& host_p2p_;
  DeviceQueue& queue_;
  std::map<std::pair<int, size_t>, Stream> streams_;  // By device.
  std::vector<CopyCursor> cursors_;
  SendRecvBuilder builder_;

  std::mutex mutex_;  // Between additions to `connections_` and the relay thread.
  std::map<int, std::unique_ptr<P2pConnection>> connections_;
  std::atomic<bool> stopping_{false};
  std::thread proxy_;
};

}  // namespace tutti::cuda
