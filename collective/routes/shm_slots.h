#pragma once

#include <vector>

#include "collective/health/waiter.h"
#include "core/doorbell.h"
#include "core/types.h"
#include "transport/shm/segment.h"

namespace tutti {

// The shared memory of the `memory` route. All ranks take the same numbered steps. In each, a rank
// fills a slot of its own, publishes it, and then reads the peers' slots that it needs. Publishing
// a step also says that the rank has finished reading all earlier steps, which frees their slots
// for reuse.
class ShmSlots {
 public:
  static size_t segment_bytes(int ranks);

  // `comm_ranks` has, for each rank here, its number in the communicator that `health` belongs to.
  ShmSlots(Mapping segment, int rank, std::vector<int> comm_ranks, Health& health);

  Health& health() const { return health_; }
  size_t slot_bytes() const { return slot_bytes_; }

  // Starts a step in which every rank publishes at most `bytes`, and returns this rank's slot.
  std::byte* begin(const Call& call, size_t bytes) {
    ++step_;
    in_flag_ = bytes <= sizeof(Flag::payload);
    if (step_ >= all_published_ + kSlots) await_free_slot(call);
    return payload(rank_);
  }

  void publish(const Call& call) {
    Flag& own = flag(rank_, step_);
    own.signature.store(call.signature, std::memory_order_relaxed);
    own.step.store(step_, std::memory_order_release);
    rank_flags_[rank_].doorbell.ring();
  }

  // Waits for what `peer` published in this step. Inline, so that the cache misses on several
  // peers' flags overlap.
  [[gnu::always_inline]] const std::byte* await(const Call& call, int peer) {
    const Flag& theirs = flag(peer, step_);
    if (theirs.step.load(std::memory_order_acquire) < step_) wait_for(call, peer, step_);
    if (theirs.signature.load(std::memory_order_relaxed) != call.signature)
      Waiter(health_, call).report_mismatch(comm_ranks_[peer]);
    published_[peer] = step_;
    return payload(peer);
  }

  // A buffer of a slot's size, for two-shot reductions. Peers write there too, so its owner must
  // await their step before it fills it again.
  std::byte* reduce_buffer(int rank) const { return slot(rank, kReduceBuffer); }

  // Starts a step in which each rank fills a cell for each rank, in place of its slot. Each must
  // then await all the others, since it takes over their cells for the next such step.
  void begin_pairwise(const Call& call) {
    begin(call, 0);
    cells_swapped_ = !cells_swapped_;
  }
  size_t cell_bytes() const { return cell_bytes_; }
  // The two ranks of a pair swap their cells in each such step. So a rank writes to the cache lines
  // that it has just read, and a line carries data each time that it changes cores.
  std::byte* cell(int source, int target) const {
    if (cells_swapped_) std::swap(source, target);
    return slot(source, kCells) + target * cell_bytes_;
  }

  // A rank that works on the others' own buffers does so between `begin_access`, which may refuse,
  // and `end_access`. A rank that has failed calls `revoke_access` before it hands its buffers back
  // to the program.
  bool begin_access();
  void end_access();
  // False if some rank is still at work after `time_limit`.
  bool revoke_access(Clock::duration time_limit);
  // Whether what this rank has read of the others' buffers may have been overwritten.
  bool was_revoked() const;

  // See HostComm::failure_flag.
  std::atomic<int>& failure_flag() const { return rank_flags_[0].failure_flag; }

 private:
  static constexpr uint64_t kSlots = 8;
  // Two more areas of a slot's size follow each rank's slots.
  static constexpr uint64_t kReduceBuffer = kSlots;
  static constexpr uint64_t kCells = kSlots + 1;
  static constexpr uint64_t kAreas = kSlots + 2;
  static constexpr size_t kMaxListed = 64;    // Of the ranks that a step lacks.
  static constexpr int kPrefetchedFlags = 8;  // About as many misses as a core can have open.

  // Two cache lines apart, since processors fetch them in pairs.
  struct alignas(2 * kCacheLine) Flag {
    std::atomic<uint64_t> step;  // Publishes the signature, and the payload here or in the slot.
    std::atomic<uint64_t> signature;
    std::byte payload[kCacheLine - 16];
  };
  struct RankFlags {
    Flag flags[kSlots];
    Doorbell doorbell;
    alignas(2 * kCacheLine) std::atomic<bool> accessing;
    alignas(2 * kCacheLine) std::atomic<bool> revoked;  // Of these two, rank 0's stands for all.
    std::atomic<int> failure_flag;
  };

  static size_t slot_bytes_for(int ranks);
  Flag& flag(int rank, uint64_t step) const { return rank_flags_[rank].flags[step % kSlots]; }
  std::byte* slot(int rank, uint64_t index) const {
    return data_ + (rank * kAreas + index) * slot_bytes_;
  }
  std::byte* payload(int rank) const {
    return in_flag_ ? flag(rank, step_).payload : slot(rank, step_ % kSlots);
  }
  void await_free_slot(const Call& call);
  void wait_for(const Call& call, int peer, uint64_t step);

  Mapping segment_;
  int rank_;
  std::vector<int> comm_ranks_;
  Health& health_;
  size_t slot_bytes_;
  size_t cell_bytes_;
  std::byte* data_;
  RankFlags* rank_flags_;
  uint64_t step_ = 0;
  bool in_flag_ = false;
  bool cells_swapped_ = false;
  std::vector<uint64_t> published_;  // The latest step that each rank is known to have published,
  uint64_t all_published_ = 0;       // and the least of those.
};

}  // namespace tutti
