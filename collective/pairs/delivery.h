#pragma once

#include <span>
#include <vector>

#include "collective/timeline.h"
#include "core/bell.h"

namespace tutti {

// One send or receive.
struct Parcel {
  bool sending;
  std::byte* data;
  size_t bytes;
  DataType type;
  int peer;
  int tag;  // Negative tags are the library's own.
  bool may_be_shorter = false;
};

// The parcels of one call, and the Work that waits for them all.
class Delivery final : public Timeline {
 public:
  struct Item : Parcel {
    Delivery* delivery;
    uint64_t id = 0;
    bool done = false;

    void finish() {
      done = true;
      delivery->left.fetch_sub(1, std::memory_order_release);
      delivery->bell_.ring();
    }
  };
  using Timeline::Timeline;

  bool reached(uint64_t /*ticket*/) override { return left.load(std::memory_order_acquire) == 0; }
  int source() const override {
    return items.size() == 1 && !items[0].sending ? items[0].peer : any_source;
  }

  void abandon() {
    left.store(0, std::memory_order_release);
    bell_.ring();
  }

  std::vector<Item> items;
  std::atomic<size_t> left{0};  // At zero, publishes the received data.
  milliseconds timeout{};
  Deadline deadline{};
  bool in_background = false;

 private:
  void nap(uint64_t ticket, microseconds time) override {
    bell_.sleep(time, [&] { return reached(ticket); });
  }

  Bell bell_;
};

}  // namespace tutti
