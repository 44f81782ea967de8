// The agreement on survivors, played with deaths, partitions and delays at every kind of moment.

#include "collective/health/regroup.h"

#include <deque>
#include <random>

#include <gtest/gtest.h>

namespace tutti::test {
namespace {

class Play {
 public:
  explicit Play(uint64_t seed)
      : random_(seed), size_(2 + pick(6)), wires_(static_cast<size_t>(size_) * size_) {
    for (int rank = 0; rank < size_; ++rank) {
      ranks_.push_back({Regroup(rank, size_), std::vector<Witness>(size_), pick(2)});
      ranks_.back().regroup.begin({}, 0, 1h, now_);
    }
    const int split_at = pick(2) == 0 ? pick(60) : -1;
    for (int step = 0; step < 3000; ++step) {
      split_ |= step == split_at;
      if (step < 100 && pick(50) == 0) ranks_[pick(size_)].dead = true;
      take_a_step(pick(size_), pick(size_));
      now_ += 5ms;
    }
  }

  // What each living rank decided, or nothing.
  std::vector<std::optional<Regroup::Outcome>> outcomes() const {
    std::vector<std::optional<Regroup::Outcome>> all;
    for (const Rank& rank : ranks_) all.push_back(rank.regroup.outcome());
    return all;
  }
  bool is_dead(int rank) const { return ranks_[rank].dead; }
  bool is_split() const { return split_; }

 private:
  struct Rank {
    Regroup regroup;
    std::vector<Witness> witnesses;
    int side;
    bool dead = false;
  };

  int pick(int count) { return static_cast<int>(random_() % count); }

  void take_a_step(int rank, int other) {
    Rank& own = ranks_[rank];
    if (own.dead) return;
    const Tell tell = [&](Notice notice) {
      notice.rank = rank;
      for (int to = 0; to < size_; ++to) wires_[rank * size_ + to].push_back(notice);
    };
    std::deque<Notice>& wire = wires_[other * size_ + rank];
    Fate& fate = own.witnesses[other].fate;
    if (other == rank) return own.regroup.tick(own.witnesses, tell, now_);
    if (split_ && ranks_[other].side != own.side) {
      if (fate == Fate::alive) fate = Fate::silent;
    } else if (ranks_[other].dead && (wire.empty() || pick(3) == 0)) {
      fate = Fate::gone;  // Its last words may have reached only some.
      wire.clear();
    } else if (!wire.empty()) {
      own.regroup.hear(wire.front(), own.witnesses, tell);
      wire.pop_front();
    }
  }

  std::mt19937_64 random_;
  int size_;
  std::vector<Rank> ranks_;
  std::vector<std::deque<Notice>> wires_;
  Deadline now_{};
  bool split_ = false;
};

TEST(Regroup, AllEndAndNoTwoGroupsGoOn) {
  int decided = 0;
  int refused = 0;
  for (uint64_t seed = 0; seed < 1500; ++seed) {
    const Play play(seed);
    const auto outcomes = play.outcomes();
    std::set<std::vector<int>> groups;
    for (int rank = 0; rank < std::ssize(outcomes); ++rank) {
      if (play.is_dead(rank)) continue;
      ASSERT_TRUE(outcomes[rank]) << "seed " << seed;
      const auto* survivors = std::get_if<Survivors>(&*outcomes[rank]);
      ASSERT_TRUE(survivors != nullptr || play.is_split()) << "seed " << seed;
      ++(survivors != nullptr ? decided : refused);
      // A group goes on only if all its members come to open it.
      const auto comes = [&](int member) {
        const auto* theirs =
            outcomes[member] ? std::get_if<Survivors>(&*outcomes[member]) : nullptr;
        return theirs != nullptr && theirs->ranks == survivors->ranks;
      };
      if (survivors != nullptr && (!play.is_split() || std::all_of(survivors->ranks.begin(),
                                                                   survivors->ranks.end(), comes)))
        groups.insert(survivors->ranks);
    }
    ASSERT_LE(groups.size(), 1) << "seed " << seed;
  }
  EXPECT_GT(decided, 1000);
  EXPECT_GT(refused, 100);
}

}  // namespace
}  // namespace tutti::test
