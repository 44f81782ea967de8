#pragma once

#include "cuda/launch_args.h"
#include "cuda/setup/setup_context.h"

namespace tutti::cuda {

// A way to run collectives on device memory. The buffers' device is current in every call.
class DeviceRoute {
 public:
  virtual ~DeviceRoute() = default;
  // Queues the call without waiting for the GPU. The stream may be in a capture.
  virtual void enqueue(const Call& call, const Plan& plan, const StreamOp& stream_op) = 0;
  // Whether `enqueue` takes the Plan of an `allreduce_rms_norm` or `alltoallv_dynamic`.
  virtual bool has_model_kernels() const { return false; }
  // The same for an allreduce of each of `buffers` in place, at most kMaxBatchBuffers, if the route
  // does that faster than on a packed copy. Returns whether it does.
  virtual bool enqueue_batch(const Call& /*call*/, const Plan& /*plan*/,
                             std::span<const BufferRef> /*buffers*/,
                             const StreamOp& /*stream_op*/) {
    return false;
  }
  // Where each call is one kernel: where those kernels count their replays, in device memory.
  virtual const ReplayCounts* replay_counts() const { return nullptr; }
  // After the last call. The route must not use the communicator any more. With `has_graphs`,
  // replays may still come, and must end.
  virtual void close(bool /*has_graphs*/) {}

  // Frees the scratch memory, which no kernel may be using. `resume` is collective, and brings it
  // back at the same addresses, so that graphs stay valid.
  virtual void suspend() {}
  virtual void resume(const SetupContext& /*setup*/) {}

  // On `nccl`, and for an alltoallv within a host: the messages to and from other ranks. A route
  // with model kernels also takes a rank's own part.
  // Elsewhere DeviceP2p carries them. `call` has no sequence number unless it is an alltoallv.
  virtual void exchange(P2pEngine& /*host_p2p*/, const Call& /*call*/, const Exchange& /*exchange*/,
                        const StreamOp& /*stream_op*/) {}
};

std::unique_ptr<DeviceRoute> make_peer_route(const SetupContext& setup);
std::unique_ptr<DeviceRoute> make_pinned_route(const SetupContext& setup);
std::unique_ptr<DeviceRoute> make_shared_gpu_route(const SetupContext& setup);
std::unique_ptr<DeviceRoute> make_staged_route(const SetupContext& setup);
std::unique_ptr<DeviceRoute> make_nccl_route(const SetupContext& setup);
// NCCL keeps a communicator's calls in one order, so the messages get one of their own.
std::unique_ptr<DeviceRoute> make_nccl_message_route(const SetupContext& setup);
// `intra_node` on this host, and staged between hosts.
std::unique_ptr<DeviceRoute> make_hierarchical_route(const SetupContext& setup,
                                                     RouteKind intra_node);

}  // namespace tutti::cuda
