#pragma once

// A byte stream in each direction between two ranks, in memory that they share.

#include <array>
#include <cstdint>
#include <span>

#include <tutti/transport.h>

#include "core/types.h"

namespace tutti {

// Each direction has a ring of records. A record begins at a cache line, with a word that publishes
// it, so a short one costs its reader a single cache miss.
//
// The data of a longer record goes in a spare buffer, if the writer holds one. The reader keeps
// that buffer for its own next write. So when both ranks send, each writes to the cache lines that
// it has just read, and a line carries data each time that it changes cores.
class ShmStream {
 public:
  static size_t segment_bytes();

  // `segment` starts out zeroed. One rank is side 0, and the other side 1.
  ShmStream(std::byte* segment, int side);

  // Nothing here waits.

  // Returns how many bytes it has taken.
  size_t write(Transport::Bytes head, Transport::Bytes body);
  // Whether `write` would take so many at once.
  bool has_room(size_t bytes) { return next_record(bytes).bytes == bytes; }
  // The unread bytes of the next record. They stay valid until they are consumed.
  std::span<const std::byte> peek();
  void consume(size_t bytes);

  // Says that this rank is about to sleep, for data or for room.
  void arm();
  // Whether the peer has done so since the last call.
  bool take_sleeper();

 private:
  static constexpr uint32_t kSpares = 8;
  static constexpr uint32_t kInRing = kSpares;

  struct Ring;
  struct Segment;
  struct alignas(8) Record {
    uint32_t bytes;  // Zero until the record is written.
    uint32_t spare;  // The buffer that holds the data, or kInRing.

    size_t ring_bytes() const {
      return round_up(sizeof(Record) + (spare == kInRing ? bytes : 0), kCacheLine);
    }
  };

  // The record for as many of `bytes` as there is room for.
  Record next_record(size_t bytes);
  std::byte* data_of(Ring& ring, uint64_t position, Record record) const;
  void clear_from(uint64_t position, size_t bytes);

  Segment* segment_;
  Ring* out_;
  Ring* in_;
  // Positions in the rings, which only grow.
  uint64_t written_ = 0;
  uint64_t cleared_ = 0;  // From `written_` up to here, each line begins with a zero word.
  uint64_t read_ = 0;
  uint64_t peer_read_ = 0;  // A copy, refreshed only when it shows too little room.
  Record reading_{};
  std::span<const std::byte> unread_;       // Of that record.
  std::array<uint32_t, kSpares> spares_{};  // A stack: the last one read is in the nearest cache.
  size_t spare_count_ = 0;
};

}  // namespace tutti
