#pragma once

#include "cuda/p2p/connection.h"

namespace tutti::cuda {

// What both ranks of a message must agree on.
inline uint32_t hash_of(const Parcel& parcel) {
  return static_cast<uint32_t>(
      mix(mix(parcel.bytes + 1, static_cast<uint64_t>(parcel.type)), parcel.tag) >> 32);
}

// Collects the messages of an exchange that one kernel carries.
class Manifest {
 public:
  void clear();
  bool empty() const { return exchange_.leg_count == 0; }
  // Takes all parcels that go the way of the first. Sends come before receives.
  void add_leg(Channel& channel, std::span<const Parcel> parcels);
  // Takes a message to this rank itself, unless there is no kernel or it already has one.
  bool add_own(const Parcel& send, const Parcel& receive);

  void launch(const Duty& duty, cudaStream_t stream);
  // A sibling that has yet to queue what the kernel waits for.
  std::optional<int> find_laggard() const;

 private:
  struct Way {
    Channel* channel;
    int peer;
    uint64_t chunks;  // Of lane 0, which has the most.
  };

  Exchange exchange_{};
  std::array<Way, Exchange::kMostLegs> ways_{};
  std::array<Consignment, kMostConsignments> messages_{};
  uint16_t count_ = 0;
  size_t blocks_ = 1;
};

}  // namespace tutti::cuda
