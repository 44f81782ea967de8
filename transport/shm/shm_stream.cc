#include "transport/shm/shm_stream.h"

#include <algorithm>
#include <atomic>
#include <bit>

#include "core/copy.h"

namespace tutti {
namespace {
// Large, because a write is slow while the reader's cache still holds the line, as it does when a
// small ring wraps around. It also holds all the eager messages that a sender has credit for.
constexpr size_t kRingBytes = 1 * kMiB;
// Bounds a record, so that the reader can start while the writer continues.
constexpr size_t kMaxRecordBytes = 64 * kKiB;
// A shorter record is quicker in the ring, where its few lines follow the one that publishes it.
constexpr size_t kMinSpareBytes = 256;
// Short records have their lines cleared so far ahead, where the cache misses overlap.
constexpr size_t kClearBytes = 4 * kKiB;
// About as many lines as a core can fetch at once.
constexpr size_t kPrefetchBytes = 1 * kKiB;
}  // namespace

struct ShmStream::Ring {
  alignas(128) std::atomic<uint64_t> read;  // Frees the records before it.
  // Set by a reader that is about to sleep, for data in this ring or for room in the other.
  alignas(128) std::atomic<bool> reader_sleeps;
  alignas(128) std::byte data[kRingBytes];

  uint64_t* word_at(uint64_t position) {
    return reinterpret_cast<uint64_t*>(data + position % kRingBytes);
  }
  void store(uint64_t position, Record record) {
    __atomic_store_n(word_at(position), std::bit_cast<uint64_t>(record), __ATOMIC_RELEASE);
  }
  Record load(uint64_t position) {
    return std::bit_cast<Record>(__atomic_load_n(word_at(position), __ATOMIC_ACQUIRE));
  }
};

struct ShmStream::Segment {
  Ring rings[2];
  std::byte spares[kSpares][kMaxRecordBytes];
};

size_t ShmStream::segment_bytes() { return sizeof(Segment); }

ShmStream::ShmStream(std::byte* segment, int side)
    : segment_(reinterpret_cast<Segment*>(segment)),
      out_(&segment_->rings[side]),
      in_(&segment_->rings[1 - side]) {
  for (uint32_t spare = side; spare < kSpares; spare += 2) spares_[spare_count_++] = spare;
}

inline std::byte* ShmStream::data_of(Ring& ring, uint64_t position, Record record) const {
  return record.spare == kInRing ? ring.data + position % kRingBytes + sizeof(Record)
                                 : segment_->spares[record.spare];
}

ShmStream::Record ShmStream::next_record(size_t bytes) {
  Record record{static_cast<uint32_t>(std::min(bytes, kMaxRecordBytes)), kInRing};
  if (record.bytes >= kMinSpareBytes && spare_count_ > 0) record.spare = spares_[spare_count_ - 1];
  // One line stays free, for the word of the record after this one.
  const auto free_bytes = [&] { return peer_read_ + kRingBytes - kCacheLine - written_; };
  if (free_bytes() < record.ring_bytes()) peer_read_ = out_->read.load(std::memory_order_acquire);
  const size_t room = std::min(free_bytes(), kRingBytes - written_ % kRingBytes);
  if (room < record.ring_bytes()) record.bytes = room > 0 ? room - sizeof(Record) : 0;
  return record;
}

// The reader looks at the line after a record, and must not take old data there for another.
void ShmStream::clear_from(uint64_t position, size_t bytes) {
  cleared_ = std::min(position + bytes, peer_read_ + kRingBytes);
  for (; position < cleared_; position += kCacheLine) out_->store(position, {});
}

size_t ShmStream::write(Transport::Bytes head, Transport::Bytes body) {
  const Record record = next_record(head.size + body.size);
  if (record.bytes == 0) return 0;
  if (record.spare != kInRing) --spare_count_;
  const uint64_t next = written_ + record.ring_bytes();
  if (next >= cleared_) clear_from(next, record.bytes < kMinSpareBytes ? kClearBytes : kCacheLine);

  std::byte* to = data_of(*out_, written_, record);
  const auto* from = static_cast<const std::byte*>(body.data);
  const size_t body_begin = std::min<size_t>(head.size, record.bytes);
  // The reader polls the first line, and would take it away between two writes. So it comes last.
  const size_t rest = std::clamp<size_t>(kCacheLine - sizeof(Record), body_begin, record.bytes);
  copy_bytes(to + rest, from + (rest - body_begin), record.bytes - rest);
  std::copy_n(static_cast<const std::byte*>(head.data), body_begin, to);
  std::copy_n(from, rest - body_begin, to + body_begin);
  out_->store(written_, record);
  written_ = next;
  return record.bytes;
}

std::span<const std::byte> ShmStream::peek() {
  if (!unread_.empty()) return unread_;
  reading_ = in_->load(read_);
  if (reading_.bytes == 0) return {};
  unread_ = {data_of(*in_, read_, reading_), reading_.bytes};
  // A message's header and its payload would otherwise miss the cache one after the other.
  for (size_t at = 0; at < std::min(unread_.size(), kPrefetchBytes); at += kCacheLine)
    __builtin_prefetch(&unread_[at]);
  return unread_;
}

void ShmStream::consume(size_t bytes) {
  unread_ = unread_.subspan(bytes);
  if (!unread_.empty()) return;
  if (reading_.spare != kInRing) spares_[spare_count_++] = reading_.spare;
  read_ += reading_.ring_bytes();
  in_->read.store(read_, std::memory_order_release);
}

void ShmStream::arm() { in_->reader_sleeps.store(true); }

// No fence orders this load after the last store, so a wake-up can be missed. That is rare and
// costs one bounded sleep, whereas a fence would slow every message.
bool ShmStream::take_sleeper() {
  return out_->reader_sleeps.load(std::memory_order_relaxed) && out_->reader_sleeps.exchange(false);
}

}  // namespace tutti
