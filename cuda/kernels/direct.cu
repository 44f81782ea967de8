#include "cuda/kernels/in_place.cuh"
#include "cuda/kernels/launch.cuh"
#include "cuda/kernels/link.cuh"

namespace tutti::cuda {
namespace {

// Registered memory on the `peer` route. The ranks say where their buffers are, each does its part
// of the work on all of them, and they say that they are done.
TUTTI_KERNEL void tutti_direct(const __grid_constant__ Task task,
                               const __grid_constant__ Peers peers,
                               const __grid_constant__ Views views) {
  __shared__ Buffers buffers;
  const int rank = peers.rank;
  const int peer = threadIdx.x;
  await_previous_kernel();
  Link link(task, peers);
  link.begin_step();
  if (link.serves_a_peer()) {
    Mail& mail = link.mail(peer, rank);
    mail.in = task.in - views.in[rank];
    mail.out = task.out - views.out[rank];
    mail.factor = task.factor;
  }
  if (link.meet(true)) {
    double factor = peer == rank ? task.factor : 1;
    if (link.serves_a_peer()) {
      const Mail& mail = link.mail(rank, peer);
      buffers.in[peer] = views.in[peer] + mail.in;
      buffers.out[peer] = views.out[peer] + mail.out;
      factor = mail.factor;
    }
    if (peer < kMostLocalRanks) buffers.factors[peer] = factor;
    // Between GPUs the link is the limit, and drawing would only hold up the warps.
    uint32_t* deck = task.is_long && peers.on_one_gpu ? &link.control(rank).deck : nullptr;
    InPlace{task, buffers, rank, __syncthreads_or(factor != 1) != 0, deck}.run_for(rank);
    link.begin_step();
    link.meet(true);
  }
  link.finish();
}

}  // namespace

void load_direct_kernel() { load(tutti_direct); }

void launch_direct(const Task& task, const Peers& peers, const Views& views, unsigned blocks,
                   cudaStream_t stream) {
  launch<tutti_direct>({blocks, !task.is_long}, stream, task, peers, views);
}

}  // namespace tutti::cuda
