#pragma once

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
  int tag;  // Negative tags are the library's own.
  bool may_be_shorter = false;
};

// For each peer, and last for any source: whether the program has lately asked for a message with
// it. The flags publish nothing.
using AwaitedPeers = std::vector<std::atomic<bool>>;

// A member of a circular list, which it can leave in constant time.
struct ListNode {
  ListNode* older = nullptr;
  ListNode* newer = nullptr;
};

// The parcels of one call, and the Work that waits for them all.
class P2pRequest final : public Completion {
 public:
  struct Item : P2pOp, ListNode {
    Item(const P2pOp& op, P2pRequest* request) : P2pOp(op), request(request) {}

    P2pRequest* request;
    uint64_t id = 0;
    Item* next_to_match = nullptr;
    bool is_in_transfer = false;  // It needs only the stream, and no call of the peer's.
  };

  P2pRequest(std::shared_ptr<Health> health, std::shared_ptr<CallbackThread> callback_thread,
             std::shared_ptr<AwaitedPeers> awaited_peers)
      : Completion(std::move(health), std::move(callback_thread)),
        awaited_peers_(std::move(awaited_peers)) {}

  void fill(std::span<const P2pOp> ops) {
    items.clear();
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
  int source() const override {
    return items.size() == 1 && !items[0].sending ? items[0].peer : any_source;
  }

  std::vector<Item> items;
  milliseconds timeout{};
  bool in_background = false;
  size_t open_index = 0;  // Among the open ones.

 private:
  void sleep_on(uint64_t /*completion_id*/, microseconds time) override {
    doorbell_.sleep(time, [&] { return is_done(); });
  }

  std::shared_ptr<AwaitedPeers> awaited_peers_;
  std::vector<int> peers_;
  std::atomic<size_t> remaining_{0};  // At zero, publishes the received data.
  Doorbell doorbell_;
};

}  // namespace tutti
