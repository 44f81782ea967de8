#pragma once

#include <map>

#include "collective/p2p/request.h"

namespace tutti {

// The open sends and receives with one peer, as the monitor must see them. Of those with one
// timeout only the oldest is watched: the others are due later, or wait for it.
class OpenMessages {
 public:
  using Item = P2pRequest::Item;

  void add(Item& item) {
    ListNode& head = lists_[item.request->timeout];
    if (head.newer == nullptr) head = {&head, &head};
    item.older = head.older;
    item.newer = &head;
    head.older = head.older->newer = &item;
    ++count_;
  }

  void remove(Item& item) {
    item.older->newer = item.newer;
    item.newer->older = item.older;
    --count_;
    // The last ring stays, since most programs have one timeout.
    if (item.older == item.newer && lists_.size() > 1) lists_.erase(item.request->timeout);
  }

  bool empty() const { return count_ == 0; }

  // Those with the shortest timeouts first.
  template <class Visit>
  void for_each_oldest(Visit visit) const {
    constexpr int kMaxWatched = 64;
    int watched = 0;
    for (const auto& [timeout, head] : lists_) {
      if (head.newer != &head) visit(static_cast<const Item&>(*head.newer));
      if (++watched == kMaxWatched) return;
    }
  }

 private:
  std::map<milliseconds, ListNode> lists_;
  size_t count_ = 0;
};

}  // namespace tutti
