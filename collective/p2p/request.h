#pragma once

// The description of host sends and receives, and the request that tracks one call's worth of them.

#include <vector>

#include "collective/completion.h"
#include "core/doorbell.h"

namespace tutti {

// One send or receive.
struct P2pOp {
  bool sending;
  std::byte* data;
  size_t bytes;
  DataType type;
  int peer;
  int tag;
  bool may_be_shorter = false;  // For a receive: `bytes` is only a capacity.
  uint16_t subtype = 0;         // Options::subtype
};

// The library's own messages have tags that a program cannot give, so the two never match.
constexpr bool is_internal_tag(int tag) { return tag < 0; }

// A flag for each peer, and a last one for any source: the program has recently waited for, or
// polled, a message with that peer. Only such messages count as blocking the rank. The flags
// publish nothing.
using AwaitedPeers = std::vector<std::atomic<bool>>;

// A node of an intrusive circular list, which can be unlinked in constant time.
struct ListNode {
  ListNode* older = nullptr;
  ListNode* newer = nullptr;
};

// The sends and receives of one call, like an MPI request. The call's Work completes when all of
// them have. It is modified only under the P2pEngine's lock.
class P2pRequest final : public Completion {
 public:
  struct Item : P2pOp, ListNode {
    Item(const P2pOp& op, P2pRequest* request) : P2pOp(op), request(request) {}

    P2pRequest* request;
    uint64_t id = 0;                // Rises in the order of posting.
    Item* next_to_match = nullptr;  // The next posted receive with this source and tag.
    bool is_in_transfer = false;    // It waits for the transport, not for the peer's call.
  };

  P2pRequest(std::shared_ptr<Health> health, std::shared_ptr<CallbackThread> callback_thread,
             std::shared_ptr<AwaitedPeers> awaited_peers)
      : Completion(std::move(health), std::move(callback_thread)),
        awaited_peers_(std::move(awaited_peers)) {}

  // Resets the request for a new call.
  void fill(std::span<const P2pOp> ops) {
    items.clear();
    is_cancelled = false;
    deferred_timeout_.store(0ms, std::memory_order_relaxed);
    peers_.clear();
    for (const P2pOp& op : ops) {
      items.emplace_back(op, this);
      peers_.push_back(op.peer);
    }
    remaining_.store(ops.size(), std::memory_order_relaxed);
  }
  // Returns whether that was the last item.
  bool finish_one() {
    const size_t remaining = remaining_.load(std::memory_order_relaxed) - 1;
    remaining_.store(remaining, std::memory_order_release);
    if (remaining == 0) doorbell_.ring();
    return remaining == 0;
  }
  // Completes the request without its data, because the group has failed.
  void abandon() {
    remaining_.store(0, std::memory_order_release);
    doorbell_.ring();
  }
  bool is_done() const { return remaining_.load(std::memory_order_acquire) == 0; }

  void mark_awaited() const {
    for (const int peer : peers_) {
      std::atomic<bool>& flag =
          peer == any_source ? awaited_peers_->back() : (*awaited_peers_)[peer];
      if (!flag.load(std::memory_order_relaxed)) flag.store(true, std::memory_order_relaxed);
    }
  }
  bool reached(uint64_t /*completion_id*/) override {
    if (is_done()) return true;
    mark_awaited();
    return false;
  }
  int source(uint64_t /*completion_id*/) const override {
    return items.size() == 1 && !items[0].sending ? items[0].peer : any_source;
  }

  void set_timeout(milliseconds time) override {
    timeouts_set_.fetch_add(1, std::memory_order_relaxed);
    deferred_timeout_.store(time, std::memory_order_release);
  }
  bool was_cancelled() const override { return is_cancelled; }

  // Zero while a deferred request is not watched.
  milliseconds current_timeout() const {
    return is_deferred ? deferred_timeout_.load(std::memory_order_acquire) : timeout;
  }
  // Changes whenever the timeout starts anew.
  uint64_t timeout_epoch() const {
    return is_deferred ? timeouts_set_.load(std::memory_order_relaxed) : 0;
  }

  std::vector<Item> items;
  milliseconds timeout{};
  bool is_deferred = false;  // Options::defer_timeout
  bool is_cancelled = false;
  bool in_background = false;
  size_t open_index = 0;  // In P2pEngine's list of open requests.

 private:
  void sleep_on(uint64_t /*completion_id*/, microseconds time) override {
    doorbell_.sleep(time, [&] { return is_done(); });
  }

  std::shared_ptr<AwaitedPeers> awaited_peers_;
  // A copy of the items' peers for `mark_awaited`, which runs without the engine's lock.
  std::vector<int> peers_;
  std::atomic<size_t> remaining_{0};  // At zero, publishes the received data.
  // The program sets these two without the engine's lock. The timeout publishes the count.
  std::atomic<milliseconds> deferred_timeout_{};
  std::atomic<uint64_t> timeouts_set_{0};
  Doorbell doorbell_;
};

}  // namespace tutti
