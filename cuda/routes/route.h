#pragma once

#include "cuda/device_queue.h"
#include "cuda/kernels/coll_args.h"
#include "cuda/runtime/device_memory.h"
#include "cuda/setup/route_choice.h"

namespace tutti::cuda {

// A way to run collectives on device memory. The buffers' device is current in every call.
class DeviceRoute {
 public:
  virtual ~DeviceRoute() = default;
  // Queues the call without waiting for the GPU.
  virtual void enqueue(const Call& call, const Plan& plan, const StreamOp& stream_op) = 0;
};

// What a route is set up from. All ranks do so together, as part of `call`.
struct SetupContext {
  HostComm& host_comm;
  const Call& call;
  DeviceQueue& queue;
  int device;
  std::span<const GpuPeerInfo> peer_infos;
  size_t scratch_bytes;  // The most device memory that the route may take.

  // Runs `step` on all ranks, and throws Unusable on all if it fails on any.
  void on_all_ranks(const std::function<void()>& step) const;
  // Every rank's `own`, mapped here.
  std::vector<std::shared_ptr<DeviceMemory>> share(const std::shared_ptr<DeviceMemory>& own) const;
};

// A route that cannot be set up, as all ranks have found. The group is still in step.
struct Unusable : Error {
  explicit Unusable(const Error& cause) : Error(cause) {}
};

std::unique_ptr<DeviceRoute> make_peer_route(const SetupContext& setup);
std::unique_ptr<DeviceRoute> make_shared_gpu_route(const SetupContext& setup);
std::unique_ptr<DeviceRoute> make_staged_route(const SetupContext& setup);
std::unique_ptr<DeviceRoute> make_nccl_route(const SetupContext& setup);
// `intra_node` on this host, and staged between hosts.
std::unique_ptr<DeviceRoute> make_hierarchical_route(const SetupContext& setup,
                                                     RouteKind intra_node);

// The kernel's form of a call.
bool is_long(size_t bytes);
KernelContext make_context(const Call& call, const StreamOp& stream_op);
CollArgs make_coll_args(const Call& call, const Plan& plan, const StreamOp& stream_op);
PeerPtrs peer_ptrs_of(const Plan& plan);

// `wanted` blocks for each multiprocessor of `device`, within the user's cap.
unsigned max_blocks_for(int device, const Settings& settings, double wanted);

// Scales and divides `bytes` at `from` into `to`.
void queue_adjusted_copy(std::byte* to, const std::byte* from, size_t bytes,
                         const Reduction& reduction, double factor, unsigned blocks,
                         cudaStream_t stream);

}  // namespace tutti::cuda
