#pragma once

#include "collective/health/health.h"
#include "collective/p2p/request.h"
#include "cuda/runtime/stream_mem_ops.h"

namespace tutti::cuda {

// What both ranks of a message must agree on.
inline uint32_t hash_of(const P2pOp& op) {
  return static_cast<uint32_t>(mix(mix(op.bytes + 1, static_cast<uint64_t>(op.type)), op.tag) >>
                               32);
}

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
  alignas(64) SlotHeader headers[2];  // From the sender, by slot. The flags publish the chunk.
  uint64_t wants_room;                // The chunk for whose slot the sender waits.
  alignas(64) uint64_t head;          // From the receiver: frees that chunk's slot.
  uint64_t wants;                     // The first flag that the receiver waits for.

  static uint64_t chunk_of(uint64_t flag) { return flag >> 32; }

  // After a failure, these end a stream's waits.
  void release_sender() { write(head, kReleased); }
  void release_receiver() {
    for (SlotHeader& header : headers) {
      for (uint64_t& flag : header.flags) write(flag, kReleased);
    }
  }
};

// One rank's end of a CopyFifo. A chunk is a copy to or from `slot()`, between a `begin_` and an
// `end_`.
struct CopyFifoEnd {
  CopyFifo* fifo = nullptr;
  std::array<std::byte*, 2> slots{};
  uint64_t chunks = 0;  // Begun so far.

  std::byte* slot() const { return slots[chunks % 2]; }

  void begin_send(StreamMemOps& mem_ops) {
    if (++chunks > 2) mem_ops.write(fifo->wants_room, chunks).wait(fifo->head, chunks - 2);
  }
  void end_send(StreamMemOps& mem_ops, size_t bytes, uint32_t hash) const {
    CopyFifo::SlotHeader& header = fifo->headers[chunks % 2];
    mem_ops.write(header.bytes, bytes)
        .write(header.flags[0], chunks << 32 | hash)
        .write(header.flags[1], chunks << 32 | ~hash);
  }
  // Waits until the receiver has read all that was sent.
  void await_reader(StreamMemOps& mem_ops) const {
    mem_ops.write(fifo->wants_room, chunks + 2).wait(fifo->head, chunks);
  }

  void begin_receive(StreamMemOps& mem_ops, uint32_t hash) {
    const CopyFifo::SlotHeader& header = fifo->headers[++chunks % 2];
    mem_ops.write(fifo->wants, chunks << 32 | hash)
        .wait(header.flags[0], chunks << 32 | hash)
        .wait(header.flags[1], chunks << 32 | ~hash);
  }
  void end_receive(StreamMemOps& mem_ops) const { mem_ops.write(fifo->head, chunks); }

  void queue_chunk(bool sending, std::byte* data, size_t bytes, uint32_t hash,
                   cudaStream_t stream) {
    StreamMemOps mem_ops;
    sending ? begin_send(mem_ops) : begin_receive(mem_ops, hash);
    mem_ops.queue(stream);
    queue_copy(sending ? slot() : data, sending ? data : slot(), bytes, stream);
    sending ? end_send(mem_ops, bytes, hash) : end_receive(mem_ops);
    mem_ops.queue(stream);
  }
};

// A rank's ends of the two CopyFifos to and from one peer, as the monitor sees them.
struct CopyFifoPair {
  CopyFifoEnd out;
  CopyFifoEnd in;

  // Adds a copy of `stall` for each direction in which the stream waits.
  void add_stalls(Stall stall, milliseconds send_timeout, milliseconds receive_timeout,
                  std::vector<Stall>& stalls) const {
    stall.timeout = send_timeout;
    stall.progress = mix(read(out.fifo->wants_room), stall.peer);
    if (read(out.fifo->head) + 2 < read(out.fifo->wants_room)) stalls.push_back(stall);
    const uint64_t wanted = read(in.fifo->wants);
    const uint64_t chunk = CopyFifo::chunk_of(wanted);
    const uint64_t flag = read(in.fifo->headers[chunk % 2].flags[0]);
    stall.timeout = receive_timeout;
    stall.progress = mix(wanted, stall.peer);
    stall.mismatched = CopyFifo::chunk_of(flag) == chunk;
    if (read(in.fifo->head) < chunk && flag != wanted && CopyFifo::chunk_of(flag) <= chunk)
      stalls.push_back(stall);
  }

  void unblock() const {
    out.fifo->release_sender();
    in.fifo->release_receiver();
  }
};

}  // namespace tutti::cuda
