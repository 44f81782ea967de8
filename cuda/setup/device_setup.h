#pragma once

#include "cuda/dynamic_relay.h"
#include "cuda/routes/route.h"

namespace tutti::cuda {

// What the ranks agree on at `prepare`, or at their first device call.
struct DeviceSetup {
  // Collective. Picks the route and sets it up; if it proves unusable, the next best takes its
  // place.
  DeviceSetup(HostComm& host_comm, const Call& call, DeviceQueue& queue, std::vector<int> nic_gpus);

  // The GPU from which this rank reaches the others.
  int primary_device() const { return nic_gpus[0]; }
  SetupContext setup(HostComm& host_comm, const Call& call, DeviceQueue& queue) const;
  bool reaches_peers() const { return kind == RouteKind::peer || kind == RouteKind::shared_gpu; }

  void close_routes(bool has_graphs) const;

  std::vector<int> nic_gpus;  // For each NIC, this rank's nearest GPU.
  std::vector<GpuPeerInfo> peer_infos;
  RouteKind kind = RouteKind::automatic;  // Stays so for a lone rank, which needs no route.
  bool any_device_ok = false;             // Else buffers must be on the primary device.
  bool is_slow_through_cpu = false;       // Peer access has lost its trial.
  std::unique_ptr<DeviceRoute> route;
  std::unique_ptr<DeviceRoute> message_route;               // If NCCL carries the messages.
  std::map<RouteKind, std::unique_ptr<DeviceRoute>> tuned;  // Those that a tuning table names.
  std::unique_ptr<DynamicRelay> relay;  // Unless the route has a kernel for dynamic counts.
  // For batches and barriers, if the budget has room.
  std::optional<DeviceBuffer<std::byte>> pack_buffer;

 private:
  void race_against_pinned(const SetupContext& setup, RouteChoice& choice);
  RouteChoice fall_back(const SetupContext& setup, const RouteChoice& failed,
                        const Unusable& cause);
};

// To another GPU of this host, which this process may not see.
GpuLink find_link(int device, const std::string& bus_id, const decltype(GpuPeerInfo::gpu)& gpu);
// Between two GPUs that this process sees.
GpuLink find_link(int device, int other);

// What this rank can say without asking the others.
GpuPeerInfo peer_info_of(const HostComm& host_comm, int device);

// For each of the communicator's NICs, the one of `devices` that is nearest to it.
std::vector<int> find_nic_gpus(const HostComm& host_comm, std::vector<int> devices);

}  // namespace tutti::cuda
