#include "cuda/kernels/primitives/launch.cuh"
#include "cuda/kernels/primitives/poison.cuh"
#include "cuda/kernels/simple.cuh"

namespace tutti::cuda {
namespace {

TUTTI_KERNEL void tutti_bulk(const __grid_constant__ Task task, const __grid_constant__ Peers peers,
                             const bool two_shot) {
  await_previous_kernel();
  Link link(task, peers);
  link.finish(run_bulk(task, peers, two_shot, link),
              [&] { poison_output(task, peers.rank, stretch_of_block(task)); });
}

}  // namespace

void load_bulk_kernel() { load(tutti_bulk); }

void launch_bulk(const Task& task, const Peers& peers, bool two_shot, unsigned blocks,
                 cudaStream_t stream) {
  launch<tutti_bulk>({blocks, !task.is_long}, stream, task, peers, two_shot);
}

}  // namespace tutti::cuda
