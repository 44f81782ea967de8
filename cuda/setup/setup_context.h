#pragma once

#include "collective/setup_steps.h"
#include "cuda/device_queue.h"
#include "cuda/runtime/device_memory.h"
#include "cuda/setup/route_choice.h"

namespace tutti::cuda {

// What a route is set up from. All ranks do so together, as part of `call`.
struct SetupContext : SetupSteps {
  DeviceQueue& queue;
  int device;
  std::span<const GpuPeerInfo> peer_infos;
  size_t scratch_bytes;  // The most device memory that the route may take.

  // Runs `step` on all ranks, and throws Unusable on all if it fails on any.
  void on_all_ranks(const std::function<void()>& step) const;
  // Returns once the device memory is zero.
  void clear(void* data, size_t bytes) const {
    cuda::clear(data, bytes, queue.context().utility_stream(device));
  }
  // Whether `own` is true on every rank.
  bool all_agree(bool own) const;
  // By rank: the descriptors of the other ranks' `own`.
  std::vector<Descriptor> exchange_exports(const DeviceMemory& own) const;
  // Every rank's `own`, mapped here.
  std::vector<std::shared_ptr<DeviceMemory>> share(const std::shared_ptr<DeviceMemory>& own) const;
  // Gives new pages to what `share` returned, after all ranks have unmapped it. Zeroes this rank's.
  void share_again(std::span<const std::shared_ptr<DeviceMemory>> all) const;
};

// A route that cannot be set up, as all ranks have found. The communicator is still usable.
struct Unusable : Error {
  explicit Unusable(const Error& cause) : Error(cause) {}
};

}  // namespace tutti::cuda
