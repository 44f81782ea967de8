#pragma once

#include "cuda/runtime/stream_mem_ops.h"

namespace tutti::cuda {

// One direction between two ranks' streams: chunks pass through two slots, and are counted from 1.
//
// A stream can only wait for "at least". To test for equality, the sender writes two flags: the
// chunk's number in the high half, and in the low half a hash of the message in one and its
// complement in the other. Both of the receiver's waits end only if it expects that very hash. The
// host can still end them by writing a larger number.
struct CopyFifo {
  static constexpr size_t kSlotBytes = size_t{1} << 20;

  struct SlotHeader {
    uint64_t flags[2];
    uint64_t bytes;
  };
  alignas(64) SlotHeader headers[2];    // From the sender, by slot. The flags publish the chunk.
  uint64_t wants_room;                  // The chunk for whose slot the sender waits.
  alignas(64) uint64_t head;            // From the receiver: frees that chunk's slot.
  uint64_t wants;                       // The first flag that the receiver waits for.
  alignas(64) uint64_t sender_gave_up;  // It may have overwritten a slot that was in use.

  static uint64_t chunk_of(uint64_t flag) { return flag >> 32; }
};

// One rank's end of a CopyFifo.
struct CopyFifoEnd {
  CopyFifo* fifo = nullptr;
  std::array<std::byte*, 2> slots{};
  uint64_t chunks = 0;  // Queued so far.

  void queue_send(const std::byte* data, size_t bytes, uint32_t hash, cudaStream_t stream) {
    const uint64_t chunk = ++chunks;
    if (chunk > 2)
      StreamMemOps().write(fifo->wants_room, chunk).wait(fifo->head, chunk - 2).queue(stream);
    queue_copy(slots[chunk % 2], data, bytes, stream);
    CopyFifo::SlotHeader& header = fifo->headers[chunk % 2];
    StreamMemOps()
        .write(header.bytes, bytes)
        .write(header.flags[0], chunk << 32 | hash)
        .write(header.flags[1], chunk << 32 | ~hash)
        .queue(stream);
  }

  void queue_receive(std::byte* data, size_t bytes, uint32_t hash, cudaStream_t stream) {
    const uint64_t chunk = ++chunks;
    const CopyFifo::SlotHeader& header = fifo->headers[chunk % 2];
    StreamMemOps()
        .write(fifo->wants, chunk << 32 | hash)
        .wait(header.flags[0], chunk << 32 | hash)
        .wait(header.flags[1], chunk << 32 | ~hash)
        .queue(stream);
    queue_copy(data, slots[chunk % 2], bytes, stream);
    StreamMemOps().write(fifo->head, chunk).queue(stream);
  }
};

}  // namespace tutti::cuda
