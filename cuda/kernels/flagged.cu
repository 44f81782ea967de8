#include "cuda/kernels/flagged.cuh"
#include "cuda/kernels/launch.cuh"

namespace tutti::cuda {
namespace {

TUTTI_KERNEL void tutti_flagged(const __grid_constant__ Task task,
                                const __grid_constant__ Peers peers, const bool two_shot) {
  __shared__ uint64_t arrived[kMostLocalRanks * kThreads];
  await_previous_kernel();
  Link link(task, peers);
  if (two_shot)
    flagged_two_shot(task, peers.rank, link, arrived + threadIdx.x);
  else
    flagged_one_shot(task, peers.rank, link, arrived + threadIdx.x);
  link.finish();
}

}  // namespace

void load_flagged_kernel() { load(tutti_flagged); }

void launch_flagged(const Task& task, const Peers& peers, bool two_shot, unsigned blocks,
                    cudaStream_t stream) {
  launch<tutti_flagged>({blocks}, stream, task, peers, two_shot);
}

}  // namespace tutti::cuda
