#pragma once

// The kernel for sends and receives between ranks whose kernels run at the same time.

#include "cuda/kernels/kernels.h"

namespace tutti::cuda {

// The start of the page in which a rank receives from one peer. The rest is two slots for each
// lane. A message is cut into a stretch for each lane, and that passes through in chunks, which are
// counted from 1.
struct alignas(4096) Inbox : Tally {
  static constexpr unsigned kMostLanes = 32;

  struct alignas(64) Lane {
    uint64_t labels[2];  // From the peer, by slot: a chunk's number and hash. Publishes the chunk.
    uint64_t drained;    // From the peer: the last of our chunks that it has read.
    uint64_t sent;       // Our own counts, kept here since a graph replays its arguments.
    uint64_t received;
  };
  Lane lanes[kMostLanes];
};

// One direction between two ranks, and the messages that take it.
struct Leg {
  Inbox* own;
  Inbox* theirs;
  uint32_t slot_bytes;
  uint16_t first;
  uint16_t end;
  uint8_t lanes;
  uint8_t peer;  // Among the ranks of this host.
  bool sending;
  int8_t
      trails;  // In place: the leg that must read each chunk before this one overwrites it. Or -1.

  // The length of each lane's stretch. Lane 0 has a chunk even of an empty message.
  TUTTI_INLINE size_t stretch_for(size_t bytes) const {
    const size_t even = Range{0, bytes}.share(0, lanes, 128).size;
    return even > kTileBytes / 2 ? even : kTileBytes / 2;
  }
};

struct Exchange : Duty {
  static constexpr int kMostLegs = 2 * (kMostLocalRanks - 1);

  Leg legs[kMostLegs];
  int leg_count;
  // A message to this rank itself.
  const std::byte* own_from;
  std::byte* own_to;
  size_t own_bytes;
};

struct Consignment {
  std::byte* data;
  size_t bytes;
  uint32_t hash;  // Of what both ranks must agree on.
  bool has_floats;
};

// They travel as an argument, and CUDA allows 32 KiB of those.
inline constexpr size_t kMostConsignments = 1024;

void load_exchange_kernels();
// `messages` has room for kMostConsignments.
void launch_exchange(const Exchange& exchange, const Consignment* messages, unsigned blocks,
                     cudaStream_t stream);

}  // namespace tutti::cuda
