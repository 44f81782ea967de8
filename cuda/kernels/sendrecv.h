#pragma once

// The kernel for sends and receives between ranks whose kernels run at the same time.

#include "collective/shape.h"
#include "cuda/kernels/context.h"

namespace tutti::cuda {

// The start of the page in which a rank receives from one peer. The rest is two slots for each
// lane. A message is cut into a stretch for each lane, and that passes through in chunks, which are
// counted from 1.
struct alignas(4096) RecvFifo : GridState {
  static constexpr unsigned kMaxChannels = 32;

  struct alignas(64) ChannelState {
    uint64_t flags[2];  // From the peer, by slot: a chunk's number and hash. Publishes the chunk.
    uint64_t head;      // From the peer: the last of our chunks that it has read.
    uint64_t sent;      // Our own counts, kept here since a graph replays its arguments.
    uint64_t received;
  };
  ChannelState channels[kMaxChannels];
};

// One direction between two ranks, and the messages that take it.
struct Direction {
  RecvFifo* own;
  RecvFifo* theirs;
  uint32_t slot_bytes;
  uint16_t first;
  uint16_t end;
  uint8_t channels;
  uint8_t peer;  // Among the ranks of this host.
  bool sending;
  int8_t wait_for_send;  // In place: the leg that must read each chunk before this one overwrites
                         // it. Or -1.

  // The length of each lane's stretch. Lane 0 has a chunk even of an empty message.
  TUTTI_INLINE size_t channel_bytes_for(size_t bytes) const {
    const size_t even = Range{0, bytes}.shard(0, channels, 128).size;
    return even > kTileBytes / 2 ? even : kTileBytes / 2;
  }
};

struct SendRecvArgs : KernelContext {
  static constexpr int kMaxDirections = 2 * (kMaxLocalRanks - 1);

  Direction directions[kMaxDirections];
  int direction_count;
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

// They travel as an argument, and CUDA allows 32 KiB of those.
inline constexpr size_t kMaxMessages = 1024;

void load_sendrecv_kernels();
// `messages` has room for kMaxMessages.
void launch_sendrecv(const SendRecvArgs& args, const MessageDesc* messages, unsigned blocks,
                     cudaStream_t stream);

}  // namespace tutti::cuda
