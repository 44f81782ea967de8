#pragma once

#include "collective/p2p/p2p_engine.h"
#include "cuda/device_queue.h"
#include "cuda/kernels/sendrecv.h"
#include "cuda/p2p/copy_fifo.h"
#include "cuda/runtime/device_memory.h"

namespace tutti::cuda {

// The way to and from one peer. Its slots are in the receiver's device memory where the sender can
// map that: kernels fill them if they can run at the same time, and else copies do. Otherwise each
// rank has pinned slots, and `proxy` carries chunks as host messages.
class P2pConnection final : private WatchedWait {
 public:
  // Blocks until the peer makes its own. `device` must be current.
  P2pConnection(HostComm& host_comm, P2pEngine& host_p2p, int peer, int device,
                bool may_use_device_memory, milliseconds timeout);

  // Host messages use the pinned slots until they end, even if the group has failed.
  ~P2pConnection();

  int device() const { return device_; }
  // For a kernel, with no messages yet. None if the channel works by copies.
  const std::optional<Direction>& direction() const { return direction_; }

  void count_chunks(bool sending, uint64_t chunks) {
    (sending ? counts_->sent : counts_->received) += chunks;
  }
  // False while the peer is a sibling (see siblings.h) that has yet to queue what our chunks so
  // far, and `more`, would wait for.
  bool is_matched(bool sending, uint64_t more) const {
    return !same_gpu_peer_ || (sending ? same_gpu_peer_->received + 2 >= counts_->sent + more
                                       : same_gpu_peer_->sent >= counts_->received + more);
  }
  void queue_chunk(bool sending, std::byte* data, size_t bytes, uint32_t hash, cudaStream_t stream);
  bool is_same_gpu_thread() const { return same_gpu_peer_ != nullptr; }
  bool is_proxied() const { return proxy_buffers_.has_value(); }
  void set_timeout(milliseconds timeout) { timeout_ = timeout; }

  // Never blocks. Returns whether anything happened.
  bool proxy();
  // Whether a chunk that the stream has let go of is still on its way.
  bool has_pending_send() const {
    return CopyFifo::chunk_of(read(out_.fifo->headers[(sent_ + 1) % 2].flags[1])) > sent_;
  }

 private:
  struct ProxyBuffer {
    alignas(64) CopyFifo::SlotHeader header;
    alignas(64) std::byte data[CopyFifo::kSlotBytes];
  };
  using CopyFifos = std::array<CopyFifo, 2>;

  struct Counts {
    std::atomic<uint64_t> sent{0};
    std::atomic<uint64_t> received{0};
  };

  template <class T>
  T swap(T own);
  // Whether both ranks say yes.
  bool agree(bool own);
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
  std::atomic<milliseconds> timeout_;
  std::optional<Pinned<CopyFifos>> fifos_;
  std::optional<DeviceMemory> recv_buffer_;
  std::optional<DeviceMemory> send_buffer_;
  std::optional<Pinned<std::array<ProxyBuffer, 4>>> proxy_buffers_;  // Two out, then two in.
  std::optional<Direction> direction_;
  CopyFifoEnd out_;
  CopyFifoEnd in_;
  std::shared_ptr<Counts> counts_ = std::make_shared<Counts>();
  std::shared_ptr<const Counts> same_gpu_peer_;

  // The relay's own.
  uint64_t sent_ = 0;
  uint64_t received_ = 0;
  std::optional<Work> sending_;
  std::optional<Work> receiving_;

  std::optional<WaitRegistration> registration_;
};

}  // namespace tutti::cuda
