#include "cuda/kernels/flagged.cuh"
#include "cuda/kernels/launch.cuh"

namespace tutti::cuda {
namespace {

TUTTI_KERNEL void tutti_flagged(const __grid_constant__ Task task,
                                const __grid_constant__ Peers peers) {
  Link link(task, peers);
  run_flagged(task, peers, link);
  link.finish();
}

}  // namespace

void load_flagged_kernel() { load(tutti_flagged); }

void launch_flagged(const Task& task, const Peers& peers, unsigned blocks, cudaStream_t stream) {
  launch<tutti_flagged>(blocks, stream, task, peers);
}

}  // namespace tutti::cuda
