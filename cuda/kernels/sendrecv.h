#pragma once

// The kernel for sends and receives between ranks whose kernels run at the same time.

#include "collective/shape.h"
#include "cuda/kernels/context.h"

namespace tutti::cuda {

// The start of the memory in which a rank receives from one peer. Two slots for each channel follow
// it. As in NCCL, a channel is one block's share of the work: a message is cut into one range for
// each channel, and a range passes through the channel's slots in chunks, numbered from 1.
struct alignas(4096) RecvFifo {
  static constexpr unsigned kMaxChannels = 32;

  struct alignas(64) ChannelState {
    // From the peer, by slot: the chunk's number and its message's hash. Publishes the chunk.
    uint64_t flags[2];
    // From the peer: the last chunk that it has read of those sent to it. Frees that chunk's slot.
    uint64_t head;
  };
  ChannelState channels[kMaxChannels];
};

// A rank's own state of one direction, in device memory.
struct DirectionState : GridState {
  // By channel: the chunks so far. They live here, since a CUDA graph replays the same arguments.
  uint64_t chunks[RecvFifo::kMaxChannels];
};

// All sends to one peer, or all receives from one peer, in one launch.
struct Direction {
  RecvFifo* own;
  RecvFifo* theirs;
  DirectionState* state;
  uint32_t slot_bytes;
  uint16_t first;  // The messages are [first, end) of the launch's list, and go in that order.
  uint16_t end;
  uint8_t channels;
  uint8_t peer;  // A local rank.
  bool sending;
  // For a receive in place: the index of the direction that must send each chunk before this
  // receive overwrites it. Otherwise -1.
  int8_t wait_for_send;

  // The length of each channel's range of a message. A short message leaves later channels idle.
  TUTTI_INLINE size_t channel_bytes_for(size_t bytes) const {
    const size_t even = Range{0, bytes}.shard(0, channels, kGpuCacheLine).size;
    return even > kMinBlockBytes / 2 ? even : kMinBlockBytes / 2;
  }
};

struct SendRecvArgs : KernelContext {
  static constexpr int kMaxDirections = 2 * (kMaxLocalRanks - 1);

  Direction directions[kMaxDirections];
  int direction_count;
  bool writes_remotely;
  // A message to this rank itself.
  const std::byte* own_from;
  std::byte* own_to;
  size_t own_bytes;
};

struct MessageDesc {
  std::byte* data;
  size_t bytes;
  uint32_t hash;  // Of what both ranks must agree on.
  bool has_floats;
};

// For one launch. The list is a kernel argument, and CUDA allows 32 KiB of arguments.
inline constexpr size_t kMaxMessages = 1024;

void load_sendrecv_kernels();
// `messages` must have room for kMaxMessages entries, however few are in use.
void launch_sendrecv(const SendRecvArgs& args, const MessageDesc* messages, unsigned blocks,
                     cudaStream_t stream);

}  // namespace tutti::cuda
