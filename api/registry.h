#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "collective/plan.h"

namespace tutti {

// The registered memory of one communicator. Its owners are the user's.
class Registry {
 public:
  void add(const std::shared_ptr<Region>& region) {
    std::erase_if(entries_, [](const Entry& entry) { return entry.owner.expired(); });
    entries_.push_back(
        {reinterpret_cast<uintptr_t>(region->data), region->bytes, region.get(), region});
  }

  // The latest region that holds all of the buffer, or null.
  const Region* find(const void* data, size_t bytes) const {
    const auto address = reinterpret_cast<uintptr_t>(data);
    const auto found = std::find_if(entries_.rbegin(), entries_.rend(), [&](const Entry& entry) {
      return address >= entry.begin && address + bytes <= entry.begin + entry.bytes &&
             !entry.owner.expired();
    });
    return found == entries_.rend() ? nullptr : found->region;
  }

 private:
  struct Entry {
    uintptr_t begin;
    size_t bytes;
    const Region* region;
    std::weak_ptr<Region> owner;
  };
  std::vector<Entry> entries_;
};

}  // namespace tutti
