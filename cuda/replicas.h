#pragma once

#include "cuda/kernels/grid_state_lease.h"
#include "cuda/nccl/local_nccl.h"
#include "cuda/setup/device_setup.h"

namespace tutti::cuda {

// A call on several device buffers of one rank: combines them into the one that is closest to the
// network, runs the collective on that, and spreads the result. All on that buffer's stream.
class Replicas {
 public:
  Replicas(HostComm& host_comm, DeviceQueue& queue, const DeviceSetup& device_setup)
      : host_comm_(host_comm),
        queue_(queue),
        device_setup_(device_setup),
        blocks_(max_blocks_for(device_setup.primary_device(), host_comm.settings(), 2)) {}

  // The index of the lead: the replica whose GPU and stream do the work.
  static size_t lead_of(std::span<const ReplicaStream> replica_streams, int primary_device);

  void enqueue(const Call& call, const Plan& plan, std::span<const ReplicaStream> replica_streams,
               const StreamOp& stream_op);

 private:
  // Makes the lead's stream wait for all replicas' streams, and those for the lead's.
  void join();
  void fork();
  LocalNccl* local_nccl(const Plan& plan);
  bool reaches(size_t replica, const std::byte* data) const;
  // Reduces the `sources`, and stores the result in the `sinks`. Both list replicas. Then finishes
  // `stream_op`.
  void reduce(const Plan& plan, std::span<const size_t> sources, std::span<const size_t> sinks,
              const Reduction& reduction, const StreamOp& stream_op);
  void reduce_reachable(std::span<const size_t> sources, std::span<const size_t> sinks,
                        size_t bytes, const Reduction& reduction, StreamOp stream_op);

  HostComm& host_comm_;
  DeviceQueue& queue_;
  const DeviceSetup& device_setup_;
  unsigned blocks_;
  GridStateLease grid_state_;
  std::map<std::vector<int>, std::unique_ptr<LocalNccl>> cliques_;

  // Of the call at hand.
  std::span<const ReplicaStream> replica_streams_;
  size_t lead_ = 0;
  std::vector<cudaStream_t> streams_;
  std::vector<DeviceStream> distinct_;
  std::vector<size_t> all_;
  std::vector<size_t> nic_replicas_;
  std::vector<size_t> unreachable_;
  std::vector<std::byte*> addresses_;  // Where the lead's kernel finds each replica.
  std::vector<BufferRef> outgoing_;
};

}  // namespace tutti::cuda
