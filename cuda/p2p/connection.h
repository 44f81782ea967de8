#pragma once

#include <list>

#include "collective/p2p/p2p_engine.h"
#include "cuda/device_queue.h"
#include "cuda/kernels/sendrecv.h"
#include "cuda/p2p/proxy.h"
#include "cuda/runtime/device_memory.h"
#include "cuda/setup/route_choice.h"

namespace tutti::cuda {

// Carries device messages to and from one peer, in chunks that pass through slots. The constructor
// agrees with the peer on one of three protocols:
//
//   kernel   The sendrecv kernel fills and empties the slots, so both ranks' kernels must run at
//            the same time. They are in the receiver's device memory, or else in pinned memory.
//   copies   A CopyFifo: slots in device memory, filled and emptied by copies between stream waits.
//   proxy    The sender cannot map the receiver's memory. Each rank has a CopyFifo in pinned
//            memory, and a Proxy sends the chunks as host messages.
class P2pConnection final : private WatchedWait {
 public:
  // Over which links the slots may be in device memory.
  enum class PeerAccess : uint8_t { none, not_through_cpu, any };

  // Blocks until the peer makes its own. The device of `stream`, which is for set-up, must be
  // current.
  P2pConnection(HostComm& host_comm, P2pEngine& host_p2p, int peer, const Stream& stream,
                PeerAccess peer_access, milliseconds timeout);

  int device() const { return device_; }
  // Whether `direction` is there. It gives a kernel's, with no messages yet.
  bool is_by_kernel() const { return direction_.has_value(); }
  Direction direction(bool sending) const;
  bool is_in_host_memory() const { return host_fifos_.has_value(); }
  CopyFifoEnd& copy_fifo(bool sending) { return sending ? copy_fifos_.out : copy_fifos_.in; }

  void count_chunks(bool sending, uint64_t chunks) {
    (sending ? counts_->sent : counts_->received) += chunks;
  }
  // False while the peer is a thread on the same GPU (see same_gpu_threads.h) that has yet to queue
  // what our chunks so far, and `more`, would wait for.
  bool is_matched(bool sending, uint64_t more) const {
    return !same_gpu_peer_ || (sending ? same_gpu_peer_->received + 2 >= counts_->sent + more
                                       : same_gpu_peer_->sent >= counts_->received + more);
  }
  bool is_same_gpu_thread() const { return same_gpu_peer_ != nullptr; }
  bool is_between_gpus() const { return is_between_gpus_; }
  bool is_proxied() const { return !proxies_.empty(); }
  // For the proxy thread: as for a Proxy, in both directions.
  bool progress();
  void finish_send() { proxies_.front().finish(); }
  bool has_pending_send() const { return proxies_.front().has_pending_send(); }
  // Before a message's chunks are queued. The monitor cannot tell which message waits, so it takes
  // the longest timeout of those that are open in that direction.
  void note_timeout(bool sending, milliseconds timeout);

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
  // Collective for the pair.
  bool allows(PeerAccess peer_access, const GpuPeerInfo& theirs);
  bool map_buffers(bool willing);
  bool writes_arrive(const Stream& stream);
  // Zeroed memory that both ranks share.
  Mapping share_segment(uint64_t purpose, size_t bytes) const;
  bool pin_host_fifos();
  void open_channels(std::byte* own, std::byte* theirs, const Stream& stream);

  void add_stalls(std::vector<Stall>& stalls) override;
  void unblock() override;

  HostComm& host_comm_;
  P2pEngine& host_p2p_;
  int peer_;
  int device_;
  bool is_between_gpus_ = false;
  milliseconds timeout_;  // Of the set-up.
  std::atomic<milliseconds> send_timeout_{timeout_};
  std::atomic<milliseconds> receive_timeout_{timeout_};
  std::optional<Pinned<CopyFifos>> fifos_;       // Shared with the peer.
  std::optional<Pinned<std::byte>> host_fifos_;  // The same, for a kernel without peer access.
  std::optional<DeviceBuffer<DirectionState>> states_;  // Of those.
  std::optional<Pinned<std::array<ProxyFifo, 2>>> proxy_fifos_;
  std::optional<DeviceMemory> recv_buffer_;
  std::optional<DeviceMemory> send_buffer_;
  std::list<Proxy> proxies_;  // For sends, and for receives.
  std::optional<Direction> direction_;
  CopyFifoPair copy_fifos_;
  std::shared_ptr<Counts> counts_ = std::make_shared<Counts>();
  std::shared_ptr<const Counts> same_gpu_peer_;

  std::optional<WaitRegistration> registration_;
};

}  // namespace tutti::cuda
