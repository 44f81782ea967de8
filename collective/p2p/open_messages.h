#pragma once

// Tracks unfinished sends and receives, so that the monitor can watch many at a small cost.

#include <map>

#include "collective/p2p/request.h"

namespace tutti {

// The open messages with one peer, in one list for each timeout. Only the oldest of each list is
// watched, since the others time out later or are queued behind it. Those with a deferred
// timeout, which may start in any order, share one more list.
class OpenMessages {
 public:
  using Item = P2pRequest::Item;

  void add(Item& item) {
    ListNode& head = lists_[key_of(item)];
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
    if (item.older == item.newer && lists_.size() > 1) lists_.erase(key_of(item));
  }

  bool empty() const { return count_ == 0; }

  // Calls `visit(item, timeout)` for the messages to watch, the shortest timeouts first.
  template <class Visit>
  void for_each_watched(Visit visit) const {
    int watched = 0;
    for (const auto& [timeout, head] : lists_) {
      if (timeout == kDeferred)
        for_each_started(head, visit);
      else if (head.newer != &head)
        visit(static_cast<const Item&>(*head.newer), timeout);
      if (++watched == kMaxWatched) return;
    }
  }

 private:
  static constexpr int kMaxWatched = 64;  // Bounds the cost if each message has its own timeout.
  static constexpr milliseconds kDeferred{0};

  static milliseconds key_of(const Item& item) {
    return item.request->is_deferred ? kDeferred : item.request->timeout;
  }

  // Of the messages with no deadline, one is enough to notice that the peer has left.
  template <class Visit>
  static void for_each_started(const ListNode& head, Visit visit) {
    int watched = 0;
    bool has_endless = false;
    for (const ListNode* at = head.newer; at != &head && watched < kMaxWatched; at = at->newer) {
      const auto& item = static_cast<const Item&>(*at);
      const milliseconds timeout = item.request->current_timeout();
      if (timeout == 0ms || (timeout == kMaxTimeout && std::exchange(has_endless, true))) continue;
      visit(item, timeout);
      ++watched;
    }
  }

  std::map<milliseconds, ListNode> lists_;
  size_t count_ = 0;
};

}  // namespace tutti
