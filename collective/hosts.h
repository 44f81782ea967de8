#pragma once

#include <algorithm>
#include <map>
#include <span>
#include <vector>

namespace tutti {

// The ranks of a communicator by host. Hosts, and the ranks on each, are numbered in rank order.
class Hosts {
 public:
  // Ranks with equal `labels` share a host.
  explicit Hosts(std::span<const int> labels) {
    std::map<int, int> numbers;
    for (int rank = 0; rank < std::ssize(labels); ++rank) {
      const int host = numbers.try_emplace(labels[rank], count()).first->second;
      if (host == count()) ranks_.emplace_back();
      places_.push_back({host, static_cast<int>(ranks_[host].size())});
      ranks_[host].push_back(rank);
    }
    const auto [smallest, largest] =
        std::minmax_element(ranks_.begin(), ranks_.end(),
                            [](const auto& a, const auto& b) { return a.size() < b.size(); });
    min_local_size_ = static_cast<int>(smallest->size());
    max_local_size_ = static_cast<int>(largest->size());
  }

  int count() const { return static_cast<int>(ranks_.size()); }
  const std::vector<int>& operator[](int host) const { return ranks_[host]; }
  int host_of(int rank) const { return places_[rank].host; }
  int local_rank_of(int rank) const { return places_[rank].local_rank; }
  const std::vector<int>& local_ranks(int rank) const { return ranks_[host_of(rank)]; }
  // The smallest and largest number of ranks on a host.
  int min_local_size() const { return min_local_size_; }
  int max_local_size() const { return max_local_size_; }
  // Whether a collective has work both within hosts and between them.
  bool is_hierarchical() const { return count() > 1 && max_local_size_ > 1; }

 private:
  struct Place {
    int host;
    int local_rank;
  };
  std::vector<std::vector<int>> ranks_;
  std::vector<Place> places_;
  int min_local_size_ = 0;
  int max_local_size_ = 0;
};

}  // namespace tutti
