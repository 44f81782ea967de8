#pragma once

#include "cuda/runtime/stream_mem_ops.h"

namespace tutti::cuda {

// One direction between two ranks' streams: chunks pass through two slots, and are counted from 1.
//
// A stream can only wait for "at least". So the sender marks a chunk twice, with its number above a
// hash of the message and above the hash's complement. Both waits end only if the receiver expects
// that very hash, and the host can still release them.
struct Pipe {
  static constexpr size_t kSlotBytes = size_t{1} << 20;

  struct Label {
    uint64_t marks[2];
    uint64_t bytes;
  };
  alignas(64) Label labels[2];          // From the sender, by slot. The marks publish the chunk.
  uint64_t wants_room;                  // The chunk that the sender is at.
  alignas(64) uint64_t drained;         // From the receiver: frees that chunk's slot.
  uint64_t wants;                       // The first mark that the receiver is at.
  alignas(64) uint64_t sender_gave_up;  // It may have overwritten a slot that was in use.

  static uint64_t chunk_of(uint64_t mark) { return mark >> 32; }
};

// One rank's end of a Pipe.
struct PipeEnd {
  Pipe* pipe = nullptr;
  std::array<std::byte*, 2> slots{};
  uint64_t chunks = 0;  // Queued so far.

  void queue_send(const std::byte* data, size_t bytes, uint32_t hash, cudaStream_t stream) {
    const uint64_t chunk = ++chunks;
    if (chunk > 2)
      Signals().write(pipe->wants_room, chunk).wait(pipe->drained, chunk - 2).queue(stream);
    queue_copy(slots[chunk % 2], data, bytes, stream);
    Pipe::Label& label = pipe->labels[chunk % 2];
    Signals()
        .write(label.bytes, bytes)
        .write(label.marks[0], chunk << 32 | hash)
        .write(label.marks[1], chunk << 32 | ~hash)
        .queue(stream);
  }

  void queue_receive(std::byte* data, size_t bytes, uint32_t hash, cudaStream_t stream) {
    const uint64_t chunk = ++chunks;
    const Pipe::Label& label = pipe->labels[chunk % 2];
    Signals()
        .write(pipe->wants, chunk << 32 | hash)
        .wait(label.marks[0], chunk << 32 | hash)
        .wait(label.marks[1], chunk << 32 | ~hash)
        .queue(stream);
    queue_copy(data, slots[chunk % 2], bytes, stream);
    Signals().write(pipe->drained, chunk).queue(stream);
  }
};

}  // namespace tutti::cuda
