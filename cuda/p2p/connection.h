#pragma once

#include "collective/p2p/p2p_engine.h"
#include "cuda/device_queue.h"
#include "cuda/kernels/sendrecv.h"
#include "cuda/p2p/proxy.h"
#include "cuda/runtime/device_memory.h"

namespace tutti::cuda {

// Carries device messages to and from one peer, in chunks that pass through slots. The constructor
// agrees with the peer on one of three protocols:
//
//   kernel   The slots are in the receiver's device memory, and the sendrecv kernel fills and
//            empties them. It needs both ranks' kernels to run at the same time.
//   copies   The same slots, filled and emptied by copies between stream waits: see CopyFifo.
//   proxy    The sender cannot map the receiver's memory. Each rank has a CopyFifo in pinned
//            memory, and a Proxy sends the chunks as host messages.
class P2pConnection final : private WatchedWait {
 public:
  // Blocks until the peer makes its own. `device` must be current.
  P2pConnection(HostComm& host_comm, P2pEngine& host_p2p, int peer, int device,
                bool may_use_device_memory, milliseconds timeout);

  int device() const { return device_; }
  // For a kernel, with no messages yet. None in the other protocols.
  const std::optional<Direction>& direction() const { return direction_; }

  void count_chunks(bool sending, uint64_t chunks) {
    (sending ? counts_->sent : counts_->received) += chunks;
  }
  // False while the peer is a thread on the same GPU (see same_gpu_threads.h) that has yet to queue
  // what our chunks so far, and `more`, would wait for.
  bool is_matched(bool sending, uint64_t more) const {
    return !same_gpu_peer_ || (sending ? same_gpu_peer_->received + 2 >= counts_->sent + more
                                       : same_gpu_peer_->sent >= counts_->received + more);
  }
  void queue_chunk(bool sending, std::byte* data, size_t bytes, uint32_t hash, cudaStream_t stream);
  bool is_same_gpu_thread() const { return same_gpu_peer_ != nullptr; }
  bool is_between_gpus() const { return is_between_gpus_; }
  bool is_proxied() const { return proxy_.has_value(); }
  Proxy& proxy() { return *proxy_; }
  void set_timeout(milliseconds timeout) { timeout_ = timeout; }

 private:
  using CopyFifos = std::array<CopyFifo, 2>;

  struct Counts {
    std::atomic<uint64_t> sent{0};
    std::atomic<uint64_t> received{0};
  };

  // Sends `own` to the peer, and returns the peer's.
  template <class T>
  T swap(T own);
  // Whether both ranks say yes.
  bool agree(bool own);
  // Whether `step` throws no Error. If it does, logs that messages go through the host.
  bool works(const std::function<void()>& step) const;
  bool map_buffers(bool willing);
  bool writes_arrive();
  void open_channels();

  std::optional<Stall> stall() override;
  void unblock() override;
  std::optional<Error> pending_error() override;

  HostComm& host_comm_;
  P2pEngine& host_p2p_;
  int peer_;
  int device_;
  bool is_between_gpus_ = false;
  std::atomic<milliseconds> timeout_;
  std::optional<Pinned<CopyFifos>> fifos_;  // Shared with the peer.
  std::optional<Pinned<CopyFifos>> proxy_fifos_;
  std::optional<DeviceMemory> recv_buffer_;
  std::optional<DeviceMemory> send_buffer_;
  std::optional<Proxy> proxy_;
  std::optional<Direction> direction_;
  CopyFifoEnd out_;
  CopyFifoEnd in_;
  std::shared_ptr<Counts> counts_ = std::make_shared<Counts>();
  std::shared_ptr<const Counts> same_gpu_peer_;

  std::optional<WaitRegistration> registration_;
};

}  // namespace tutti::cuda
