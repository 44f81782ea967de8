#pragma once

#include "cuda/launch_args.h"
#include "cuda/setup/setup_context.h"

namespace tutti::cuda {

// A way to run collectives on device memory. The buffers' device is current in every call.
class DeviceRoute {
 public:
  virtual ~DeviceRoute() = default;
  // Queues the call without waiting for the GPU.
  virtual void enqueue(const Call& call, const Plan& plan, const StreamOp& stream_op) = 0;
  // Whether what `enqueue` queues can be captured in a CUDA graph, and replayed.
  virtual bool can_capture() const { return false; }

  // Frees the scratch memory, which no kernel may be using. `resume` is collective, and brings it
  // back at the same addresses, so that graphs stay valid.
  virtual void suspend() {}
  virtual void resume(const SetupContext& /*setup*/) {}

  // Whether it has `exchange`, for the messages to and from other ranks. Otherwise DeviceP2p
  // carries them. `call` has no sequence number unless it is an alltoallv.
  virtual bool carries_messages() const { return false; }
  virtual void exchange(P2pEngine& /*host_p2p*/, const Call& /*call*/, const Exchange& /*exchange*/,
                        const StreamOp& /*stream_op*/) {}
};

std::unique_ptr<DeviceRoute> make_peer_route(const SetupContext& setup);
std::unique_ptr<DeviceRoute> make_shared_gpu_route(const SetupContext& setup);
std::unique_ptr<DeviceRoute> make_staged_route(const SetupContext& setup);
std::unique_ptr<DeviceRoute> make_nccl_route(const SetupContext& setup);
// `intra_node` on this host, and staged between hosts.
std::unique_ptr<DeviceRoute> make_hierarchical_route(const SetupContext& setup,
                                                     RouteKind intra_node);

}  // namespace tutti::cuda
