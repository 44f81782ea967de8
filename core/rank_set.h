#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <vector>

namespace tutti {

// A set of ranks, one bit each.
class RankSet {
 public:
  RankSet() = default;
  RankSet(std::initializer_list<int> ranks) : RankSet(std::span(ranks.begin(), ranks.size())) {}
  explicit RankSet(std::span<const int> ranks) {
    for (const int rank : ranks) insert(rank);
  }

  void insert(int rank) {
    if (words_.size() <= word_of(rank)) words_.resize(word_of(rank) + 1);
    words_[word_of(rank)] |= bit_of(rank);
  }
  // False for a negative number.
  bool contains(int rank) const { return (word(word_of(rank)) & bit_of(rank)) != 0; }
  bool empty() const { return words_.empty(); }
  int size() const {
    int count = 0;
    for (const uint64_t bits : words_) count += std::popcount(bits);
    return count;
  }
  // One more than the highest rank.
  size_t end() const { return empty() ? 0 : 64 * words_.size() - std::countl_zero(words_.back()); }

  bool includes(const RankSet& other) const {
    for (size_t i = 0; i < other.words_.size(); ++i) {
      if ((other.words_[i] & ~word(i)) != 0) return false;
    }
    return true;
  }
  bool intersects(const RankSet& other) const {
    for (size_t i = 0; i < std::min(words_.size(), other.words_.size()); ++i) {
      if ((words_[i] & other.words_[i]) != 0) return true;
    }
    return false;
  }
  bool operator==(const RankSet&) const = default;

  RankSet& operator|=(const RankSet& other) {
    words_.resize(std::max(words_.size(), other.words_.size()));
    for (size_t i = 0; i < other.words_.size(); ++i) words_[i] |= other.words_[i];
    return *this;
  }
  friend RankSet operator|(RankSet a, const RankSet& b) { return std::move(a |= b); }
  friend RankSet operator&(RankSet a, const RankSet& b) {
    for (size_t i = 0; i < a.words_.size(); ++i) a.words_[i] &= b.word(i);
    return std::move(a.trim());
  }
  friend RankSet operator-(RankSet a, const RankSet& b) {
    for (size_t i = 0; i < a.words_.size(); ++i) a.words_[i] &= ~b.word(i);
    return std::move(a.trim());
  }

  // Ascending.
  std::vector<int> list() const {
    std::vector<int> ranks;
    for (size_t i = 0; i < words_.size(); ++i) {
      for (uint64_t bits = words_[i]; bits != 0; bits &= bits - 1)
        ranks.push_back(static_cast<int>(64 * i) + std::countr_zero(bits));
    }
    return ranks;
  }
  std::span<const uint64_t> words() const { return words_; }

  template <class Archive>
  void fields(Archive& archive) {
    archive(words_);
    trim();
  }

 private:
  static size_t word_of(int rank) { return static_cast<size_t>(rank) / 64; }
  static uint64_t bit_of(int rank) { return uint64_t{1} << static_cast<size_t>(rank) % 64; }
  uint64_t word(size_t index) const { return index < words_.size() ? words_[index] : 0; }
  RankSet& trim() {
    while (!words_.empty() && words_.back() == 0) words_.pop_back();
    return *this;
  }

  std::vector<uint64_t> words_;  // The last is never 0.
};

}  // namespace tutti
