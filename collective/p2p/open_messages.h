#pragma once

// Tracks unfinished sends and receives, so that the monitor can watch many at a small cost.

#include <map>

#include "collective/p2p/request.h"

namespace tutti {

// The open messages with one peer, in one list for each timeout. Only the oldest of each list is
// watched, since the others time out later or are queued behind it.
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
    // Drop a list that is now empty, unless it is the only one: most programs use a single timeout,
    // and would allocate the list again for each message.
    if (item.older == item.newer && lists_.size() > 1) lists_.erase(item.request->timeout);
  }

  bool empty() const { return count_ == 0; }

  // Visits the oldest message of each list, the shortest timeouts first.
  template <class Visit>
  void for_each_oldest(Visit visit) const {
    constexpr int kMaxWatched = 64;  // Bounds the cost if each message has its own timeout.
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
