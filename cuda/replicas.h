#pragma once

#include "cuda/kernels/grid_state_lease.h"
#include "cuda/nccl/local_nccl.h"
#include "cuda/setup/device_setup.h"

namespace tutti::cuda {

// A call on several device buffers of one rank: combines them into the one that is closest to the
// network, runs the collective on that, and spreads the result. All on that buffer's stream.
class Replicas {
 public:
  Replicas(Group& group, Lane& lane, const Agreement& agreement)
      : group_(group),
        lane_(lane),
        agreement_(agreement),
        blocks_(most_blocks(agreement.home(), group.settings(), 2)) {}

  // The index of the buffer whose GPU does the work.
  static size_t lead_of(std::span<const Placement> placements, int home);

  void enqueue(const Call& call, const Plan& plan, std::span<const Placement> placements,
               const Slot& slot);

 private:
  void join();
  void fork();
  LocalNccl* local_nccl(const Plan& plan);
  bool reaches(size_t replica, const std::byte* data) const;
  // Folds the `sources`, and stores the result in the `sinks`. Both list replicas. Then finishes
  // `slot`.
  void fold(const Plan& plan, std::span<const size_t> sources, std::span<const size_t> sinks,
            const Reduction& reduction, const Slot& slot);
  void fold_reachable(std::span<const size_t> sources, std::span<const size_t> sinks, size_t bytes,
                      const Reduction& reduction, Slot slot);

  Group& group_;
  Lane& lane_;
  const Agreement& agreement_;
  unsigned blocks_;
  TallyLease tally_;
  std::map<std::vector<int>, std::unique_ptr<LocalNccl>> cliques_;

  // Of the call at hand.
  std::span<const Placement> placements_;
  size_t lead_ = 0;
  std::vector<cudaStream_t> streams_;
  std::vector<DeviceStream> distinct_;
  std::vector<size_t> all_;
  std::vector<size_t> exits_;
  std::vector<size_t> distant_;
  std::vector<std::byte*> addresses_;  // Where the lead's kernel finds each replica.
  std::vector<Piece> outgoing_;
};

}  // namespace tutti::cuda
