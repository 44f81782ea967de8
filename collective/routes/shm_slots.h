#pragma once

#include <vector>

#include "collective/health/waiter.h"
#include "core/doorbell.h"
#include "core/types.h"
#include "transport/shm/segment.h"

namespace tutti {

// The shared memory of the `memory` route. All ranks take the same numbered steps. In each, a rank
// fills a slot of its own and posts it, and then reads the slots of whom it likes. To post a step
// is also to say that one has finished reading the steps before, which is what frees their slots.
class Board {
 public:
  static size_t segment_bytes(int ranks);

  // `names` has, for each rank here, its number in the group that `health` belongs to.
  Board(Mapping segment, int rank, std::vector<int> names, Health& health);

  Health& health() const { return health_; }
  size_t slot_bytes() const { return slot_bytes_; }

  // Starts a step in which every rank posts at most `bytes`, and returns where ours go.
  std::byte* begin(const Call& call, size_t bytes) {
    ++step_;
    in_flag_ = bytes <= sizeof(Flag::payload);
    if (step_ >= all_posted_ + kSlots) await_free_slot(call);
    return payload(rank_);
  }

  void post(const Call& call) {
    Flag& own = flag(rank_, step_);
    own.stamp.store(call.stamp, std::memory_order_relaxed);
    own.step.store(step_, std::memory_order_release);
    desks_[rank_].bell.ring();
  }

  // Waits for what `peer` posted in this step.
  const std::byte* await(const Call& call, int peer) {
    const Flag& theirs = flag(peer, step_);
    if (theirs.step.load(std::memory_order_acquire) < step_) wait_for(call, peer, step_);
    if (theirs.stamp.load(std::memory_order_relaxed) != call.stamp)
      Waiter(health_, call).dispute(names_[peer]);
    posted_[peer] = step_;
    return payload(peer);
  }

  // A rank's tray has a slot's size. Others write there too, so its owner must see their posts
  // before it fills it again.
  std::byte* tray(int rank) const { return slot(rank, kSlots); }

  // A rank that works on the others' own buffers does so between `enter`, which may refuse, and
  // `leave`. A rank that has failed calls `evict` before it hands its buffers back to the program.
  bool enter();
  void leave();
  // False if some rank is still at work after `patience`.
  bool evict(Clock::duration patience);
  // Whether what this rank has read of the others' buffers may have been overwritten.
  bool was_evicted() const;

 private:
  static constexpr uint64_t kSlots = 8;
  static constexpr size_t kMaxListed = 64;  // Of the ranks that a step lacks.

  // Two cache lines apart, since processors fetch them in pairs.
  struct alignas(2 * kCacheLine) Flag {
    std::atomic<uint64_t> step;  // Publishes the stamp, and the payload here or in the slot.
    std::atomic<uint64_t> stamp;
    std::byte payload[kCacheLine - 16];
  };
  struct Desk {
    Flag flags[kSlots];
    Bell bell;
    alignas(2 * kCacheLine) std::atomic<bool> visiting;
    alignas(2 * kCacheLine) std::atomic<bool> evicting;  // Rank 0's stands for all.
  };

  static size_t slot_bytes_for(int ranks);
  Flag& flag(int rank, uint64_t step) const { return desks_[rank].flags[step % kSlots]; }
  std::byte* slot(int rank, uint64_t index) const {
    return slots_ + (rank * (kSlots + 1) + index) * slot_bytes_;
  }
  std::byte* payload(int rank) const {
    return in_flag_ ? flag(rank, step_).payload : slot(rank, step_ % kSlots);
  }
  void await_free_slot(const Call& call);
  void wait_for(const Call& call, int peer, uint64_t step);

  Mapping segment_;
  int rank_;
  std::vector<int> names_;
  Health& health_;
  size_t slot_bytes_;
  std::byte* slots_;
  Desk* desks_;
  uint64_t step_ = 0;
  bool in_flag_ = false;
  std::vector<uint64_t> posted_;  // The latest step that each rank is known to have posted,
  uint64_t all_posted_ = 0;       // and the least of those.
};

}  // namespace tutti
