#include "collective/routes/shm_slots.h"

#include <algorithm>
#include <thread>

#include "core/thresholds.h"

namespace tutti {

size_t Board::slot_bytes_for(int ranks) {
  return std::max(std::min(tuning.slot_bytes, 64 * kKiB * ranks), ranks * kCacheLine);
}

size_t Board::segment_bytes(int ranks) {
  return ranks * ((kSlots + 1) * slot_bytes_for(ranks) + sizeof(Desk));
}

Board::Board(Mapping segment, int rank, std::vector<int> names, Health& health)
    : segment_(std::move(segment)),
      rank_(rank),
      names_(std::move(names)),
      health_(health),
      slot_bytes_(slot_bytes_for(static_cast<int>(names_.size()))),
      slots_(segment_.data()),
      desks_(reinterpret_cast<Desk*>(slots_ + names_.size() * (kSlots + 1) * slot_bytes_)),
      posted_(names_.size()) {}

void Board::await_free_slot(const Call& call) {
  const uint64_t needed = step_ - kSlots + 1;
  posted_[rank_] = step_ - 1;
  for (int peer = 0; peer < std::ssize(posted_); ++peer) {
    if (posted_[peer] >= needed) continue;
    // A recent step, if it is there, saves looking again for the next few.
    const uint64_t recent = step_ - kSlots / 2;
    if (flag(peer, recent).step.load(std::memory_order_acquire) >= recent) {
      posted_[peer] = recent;
    } else {
      wait_for(call, peer, needed);
      posted_[peer] = needed;
    }
  }
  all_posted_ = *std::min_element(posted_.begin(), posted_.end());
}

void Board::wait_for(const Call& call, int peer, uint64_t step) {
  const auto is_posted = [&] {
    return flag(peer, step).step.load(std::memory_order_acquire) >= step;
  };
  struct Unposted final : Waiter::Roll {
    Unposted(const Board& board, uint64_t step) : board(board), step(step) {}
    std::vector<int> missing() const override {
      std::vector<int> ranks;
      for (int rank = 0; rank < std::ssize(board.names_) && ranks.size() < kMaxListed; ++rank) {
        if (rank != board.rank_ &&
            board.flag(rank, step).step.load(std::memory_order_relaxed) < step)
          ranks.push_back(board.names_[rank]);
      }
      return ranks;
    }
    const Board& board;
    uint64_t step;
  } unposted(*this, step);
  Waiter waiter(health_, call, needs_every_rank(call) ? &unposted : nullptr);
  while (!is_posted()) {
    const microseconds time = waiter.pause(names_[peer]);
    if (time > 0us) desks_[peer].bell.sleep(time, is_posted);
  }
}

bool Board::enter() {
  desks_[rank_].visiting = true;
  return !desks_[0].evicting;
}

void Board::leave() { desks_[rank_].visiting.store(false, std::memory_order_release); }

bool Board::evict(Clock::duration patience) {
  leave();
  desks_[0].evicting = true;
  const Deadline start = Clock::now();
  for (size_t peer = 0; peer < posted_.size(); ++peer) {
    // A visit waits for nobody.
    for (; desks_[peer].visiting; std::this_thread::sleep_for(100us)) {
      if (Clock::now() - start > patience) return false;
    }
  }
  return true;
}

bool Board::was_evicted() const { return desks_[0].evicting; }

}  // namespace tutti
