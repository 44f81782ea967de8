#include "collective/routes/shm_slots.h"

#include <algorithm>
#include <thread>

#include "core/thresholds.h"

namespace tutti {

size_t ShmSlots::slot_bytes_for(int ranks) {
  return std::max(std::min(thresholds.slot_bytes, thresholds.slot_bytes_per_rank * ranks),
                  ranks * kCacheLine);
}

size_t ShmSlots::segment_bytes(int ranks) {
  return ranks * (kAreas * slot_bytes_for(ranks) + sizeof(RankFlags));
}

ShmSlots::ShmSlots(Mapping segment, int rank, std::vector<int> comm_ranks, Health& health)
    : segment_(std::move(segment)),
      rank_(rank),
      comm_ranks_(std::move(comm_ranks)),
      health_(health),
      slot_bytes_(slot_bytes_for(static_cast<int>(comm_ranks_.size()))),
      cell_bytes_(slot_bytes_ / comm_ranks_.size() / kCacheLine * kCacheLine),
      data_(segment_.data()),
      rank_flags_(reinterpret_cast<RankFlags*>(data_ + comm_ranks_.size() * kAreas * slot_bytes_)),
      published_(comm_ranks_.size()) {}

void ShmSlots::await_free_slot(const Call& call) {
  const uint64_t needed = step_ - kSlots + 1;
  published_[rank_] = step_ - 1;
  for (int peer = 0; peer < std::ssize(published_); ++peer) {
    if (published_[peer] >= needed) continue;
    // A recent step, if it is there, saves looking again for the next few.
    const uint64_t recent = step_ - kSlots / 2;
    if (flag(peer, recent).step.load(std::memory_order_acquire) >= recent) {
      published_[peer] = recent;
    } else {
      wait_for(call, peer, needed);
      published_[peer] = needed;
    }
  }
  all_published_ = *std::min_element(published_.begin(), published_.end());
}

void ShmSlots::wait_for(const Call& call, int peer, uint64_t step) {
  const auto is_published = [&] {
    return flag(peer, step).step.load(std::memory_order_acquire) >= step;
  };
  struct Unpublished final : Waiter::Roll {
    Unpublished(const ShmSlots& slots, uint64_t step) : slots(slots), step(step) {}
    std::vector<int> missing() const override {
      std::vector<int> ranks;
      for (int rank = 0; rank < std::ssize(slots.comm_ranks_) && ranks.size() < kMaxListed;
           ++rank) {
        if (rank != slots.rank_ &&
            slots.flag(rank, step).step.load(std::memory_order_relaxed) < step)
          ranks.push_back(slots.comm_ranks_[rank]);
      }
      return ranks;
    }
    const ShmSlots& slots;
    uint64_t step;
  } unpublished(*this, step);
  Waiter waiter(health_, call, needs_every_rank(call) ? &unpublished : nullptr);
  const int end = std::min(peer + 1 + kPrefetchedFlags, static_cast<int>(comm_ranks_.size()));
  while (!is_published()) {
    // The next peers are awaited next. A flag that has not changed is in this core's cache.
    for (int next = peer + 1; next < end; ++next) __builtin_prefetch(&flag(next, step));
    const microseconds time = waiter.pause(comm_ranks_[peer]);
    if (time > 0us) rank_flags_[peer].doorbell.sleep(time, is_published);
  }
}

bool ShmSlots::begin_access() {
  rank_flags_[rank_].accessing = true;
  return !rank_flags_[0].revoked;
}

void ShmSlots::end_access() {
  rank_flags_[rank_].accessing.store(false, std::memory_order_release);
}

bool ShmSlots::revoke_access(Clock::duration time_limit) {
  end_access();
  rank_flags_[0].revoked = true;
  const Deadline start = Clock::now();
  for (size_t peer = 0; peer < published_.size(); ++peer) {
    // A peer waits for nobody during its access, so that ends soon unless the peer is stopped.
    for (; rank_flags_[peer].accessing; std::this_thread::sleep_for(100us)) {
      if (Clock::now() - start > time_limit) return false;
    }
  }
  return true;
}

bool ShmSlots::was_revoked() const { return rank_flags_[0].revoked; }

}  // namespace tutti
