#pragma once

#include "cuda/kernels/grid_state_lease.h"
#include "cuda/nccl/local_nccl.h"
#include "cuda/setup/device_setup.h"

namespace tutti::cuda {

// A call on several device buffers of one rank: combines them into the one that is closest to the
// network, runs the collective on that, and spreads the result.
class Replicas {
 public:
  Replicas(HostComm& host_comm, DeviceQueue& queue, const DeviceSetup& device_setup)
      : host_comm_(host_comm),
        queue_(queue),
        device_setup_(device_setup),
        blocks_(max_blocks_for(device_setup.primary_device(), host_comm.settings(), 2)) {}

  // The index of the lead: the replica whose GPU and stream run the collective.
  static size_t lead_of(std::span<const ReplicaStream> replica_streams, int primary_device);

  // Does for these GPUs all that can wait for one. Otherwise the first call on them does.
  void prepare(std::span<const int> devices);
  void enqueue(const Call& call, const Plan& plan, std::span<const ReplicaStream> replica_streams,
               const StreamOp& stream_op);
  // Makes the streams of the last call's replicas wait for the lead's.
  void fork();

 private:
  // Which replicas are reduced, and which get the result.
  struct Step {
    std::span<const size_t> sources;
    std::span<const size_t> sinks;
    Reduction reduction;

    bool involves(size_t replica) const;
  };

  // Makes the lead's stream wait for all replicas' streams.
  void join();
  void queue_steps(const Call& call, const Plan& plan, const StreamOp& stream_op);
  LocalNccl* local_nccl(const Plan& plan);
  void pin_bounce_buffer();
  bool reaches(int device, size_t replica, const std::byte* data) const;
  bool can_shard(const Plan& plan, const Step& step) const;

  // Each begins and ends on the lead's stream, and then finishes `stream_op`.
  void reduce(const Plan& plan, const Step& step, const StreamOp& stream_op);
  void reduce_in_shards(const Plan& plan, const Step& step, const StreamOp& stream_op);
  void reduce_through_host(const Plan& plan, const Step& step, const StreamOp& stream_op);
  // On the current device, at `addresses_`.
  void launch(Step step, size_t bytes, StreamOp stream_op, int grid_state);

  HostComm& host_comm_;
  DeviceQueue& queue_;
  const DeviceSetup& device_setup_;
  unsigned blocks_;
  GridStateLease grid_state_;
  std::map<std::vector<int>, std::unique_ptr<LocalNccl>> cliques_;
  std::vector<int> prepared_;
  std::map<std::pair<int, int>, bool> peer_access_;  // From the first device to the second.
  std::optional<Pinned<std::byte>> bounce_buffer_;

  // Of the call at hand.
  std::span<const ReplicaStream> replica_streams_;
  size_t lead_ = 0;
  std::vector<cudaStream_t> streams_;
  std::vector<DeviceStream> distinct_;
  std::vector<size_t> first_on_gpu_;  // One replica for each GPU.
  std::vector<size_t> all_;
  std::vector<size_t> nic_replicas_;
  std::vector<size_t> unreachable_;
  std::vector<std::byte*> addresses_;  // Where the kernel finds each replica.
  std::vector<BufferRef> outgoing_;
};

}  // namespace tutti::cuda
