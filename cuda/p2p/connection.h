#pragma once

#include "collective/p2p/p2p_engine.h"
#include "cuda/device_queue.h"
#include "cuda/kernels/sendrecv.h"
#include "cuda/p2p/copy_fifo.h"
#include "cuda/runtime/device_memory.h"

namespace tutti::cuda {

// The way to and from one peer. Its slots are in the receiver's device memory where the sender can
// map that: kernels fill them if they can run at the same time, and else copies do. Otherwise each
// rank has pinned slots, and `relay` carries chunks as host messages.
class Channel final : private Probe {
 public:
  // Blocks until the peer makes its own. `device` must be current.
  Channel(Group& group, Post& post, int peer, int device, bool may_use_device_memory,
          milliseconds timeout);

  // Host messages use the pinned slots until they end, even if the group has failed.
  ~Channel();

  int device() const { return device_; }
  // For a kernel, with no messages yet. None if the channel works by copies.
  const std::optional<Leg>& leg() const { return leg_; }

  void count_chunks(bool sending, uint64_t chunks) {
    (sending ? counts_->sent : counts_->received) += chunks;
  }
  // False while the peer is a sibling (see siblings.h) that has yet to queue what our chunks so
  // far, and `more`, would wait for.
  bool is_matched(bool sending, uint64_t more) const {
    return !sibling_ || (sending ? sibling_->received + 2 >= counts_->sent + more
                                 : sibling_->sent >= counts_->received + more);
  }
  void queue_chunk(bool sending, std::byte* data, size_t bytes, uint32_t hash, cudaStream_t stream);
  bool is_to_sibling() const { return sibling_ != nullptr; }
  bool is_relayed() const { return relayed_.has_value(); }
  void set_timeout(milliseconds timeout) { timeout_ = timeout; }

  // Never blocks. Returns whether anything happened.
  bool relay();
  // Whether a chunk that the stream has let go of is still on its way.
  bool has_cargo() const {
    return Pipe::chunk_of(read(out_.pipe->labels[(sent_ + 1) % 2].marks[1])) > sent_;
  }

 private:
  struct Cargo {
    alignas(64) Pipe::Label label;
    alignas(64) std::byte data[Pipe::kSlotBytes];
  };
  using Pipes = std::array<Pipe, 2>;

  struct Counts {
    std::atomic<uint64_t> sent{0};
    std::atomic<uint64_t> received{0};
  };

  template <class T>
  T swap(T own);
  // Whether both ranks say yes.
  bool agree(bool own);
  bool map_inboxes(bool willing);
  bool writes_arrive();
  void open_lanes();

  std::optional<Stall> stall() override;
  void release() override;
  std::optional<Error> doubt() override;

  Group& group_;
  Post& post_;
  int peer_;
  int device_;
  std::atomic<milliseconds> timeout_;
  std::optional<Pinned<Pipes>> pipes_;
  std::optional<DeviceMemory> inbox_;
  std::optional<DeviceMemory> outbox_;
  std::optional<Pinned<std::array<Cargo, 4>>> relayed_;  // Two out, then two in.
  std::optional<Leg> leg_;
  PipeEnd out_;
  PipeEnd in_;
  std::shared_ptr<Counts> counts_ = std::make_shared<Counts>();
  std::shared_ptr<const Counts> sibling_;

  // The relay's own.
  uint64_t sent_ = 0;
  uint64_t received_ = 0;
  std::optional<Work> sending_;
  std::optional<Work> receiving_;

  std::optional<Attachment> attachment_;
};

}  // namespace tutti::cuda
