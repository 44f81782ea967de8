#include "cuda/kernels/ll.cuh"
#include "cuda/kernels/primitives/launch.cuh"
#include "cuda/kernels/primitives/poison.cuh"

namespace tutti::cuda {
namespace {

TUTTI_KERNEL void tutti_flagged(const __grid_constant__ Task task,
                                const __grid_constant__ Peers peers, const bool two_shot) {
  __shared__ uint64_t arrived[kMostLocalRanks * kThreads];
  await_previous_kernel();
  Link link(task, peers);
  const bool complete = two_shot ? flagged_two_shot(task, peers.rank, link, arrived + threadIdx.x)
                                 : flagged_one_shot(task, peers.rank, link, arrived + threadIdx.x);
  link.finish(complete, [&] {
    const size_t each = (two_shot ? task.geometry.ranks : 1) * kThreads * 8;
    for (size_t at = blockIdx.x * each; at < task.geometry.bytes; at += gridDim.x * each)
      poison_output(task, peers.rank, {at, each});
  });
}

}  // namespace

void load_flagged_kernel() { load(tutti_flagged); }

void launch_flagged(const Task& task, const Peers& peers, bool two_shot, unsigned blocks,
                    cudaStream_t stream) {
  launch<tutti_flagged>({blocks}, stream, task, peers, two_shot);
}

}  // namespace tutti::cuda
