#include "cuda/kernels/primitives/block_sync.cuh"
#include "cuda/kernels/primitives/launch.cuh"
#include "cuda/kernels/primitives/poison.cuh"
#include "cuda/kernels/zero_copy.cuh"

namespace tutti::cuda {
namespace {

// A block that gives up must not let its buffers go while the same block of another rank may still
// use them. It takes back its posts, which stops those that have yet to start, and waits for those
// that are at work. `step` is the call's first.
__device__ __forceinline__ void revoke_access(const Task& task, const Link& link, int rank,
                                              uint32_t step) {
  // A peer that has missed the revocation had posted before it, and that post arrives in this time.
  constexpr uint64_t kTimeToArrive = 1'000'000;
  // For a peer that died at work. It allows 1 GB/s.
  const uint64_t time_to_work = 300'000'000 + task.geometry.whole_bytes();
  const int peer = threadIdx.x;
  const uint64_t start = nanoseconds();
  const auto posted = [&](uint32_t at) {
    return shared(link.mail(rank, peer, at).header).load(memory_order_acquire);
  };
  bool never_came = false;
  if (link.serves_a_peer()) {
    for (const uint32_t at : {step, step + 1})
      shared(link.mail(peer, rank, at).header).store(~link.header(step), memory_order_release);
    while (nanoseconds() - start < kTimeToArrive) {
    }
    const uint64_t seen = posted(step);
    const auto seen_step = static_cast<uint32_t>(seen >> 32);
    never_came = seen != link.header(step) && seen_step != ~step && seen_step != step + 2;
  }
  // Nobody starts before all have come.
  if (__syncthreads_or(never_came) != 0) return;
  while (link.serves_a_peer() && posted(step) == link.header(step) &&
         posted(step + 1) != link.header(step + 1) && nanoseconds() - start < time_to_work) {
  }
  __syncthreads();
}

// False if the call is given up.
__device__ __forceinline__ bool run_direct(const Task& task, const Peers& peers, const Views& views,
                                           Link& link) {
  __shared__ Buffers buffers;
  const int rank = peers.rank;
  const int peer = threadIdx.x;
  if (link.serves_a_peer()) {
    Mail& mail = link.mail(peer, rank);
    mail.in = task.in - views.in[rank];
    mail.out = task.out - views.out[rank];
    mail.factor = task.factor;
  }
  if (!link.meet(true)) return false;

  double factor = peer == rank ? task.factor : 1;
  bool is_revoked = false;
  if (link.serves_a_peer()) {
    Mail& mail = link.mail(rank, peer);
    // The peer may have given up while this block waited for a third.
    is_revoked = shared(mail.header).load(memory_order_relaxed) != link.header(link.step());
    buffers.in[peer] = views.in[peer] + mail.in;
    buffers.out[peer] = views.out[peer] + mail.out;
    factor = mail.factor;
  }
  // The stream must not drain before this rank's host knows of the failure.
  for (Patience patience = link.patience(); is_revoked && patience.holds(peer);) {
  }
  if (__syncthreads_or(is_revoked) != 0) return false;
  if (peer < kMostLocalRanks) buffers.factors[peer] = factor;
  // Between GPUs the link is the limit, and drawing would only hold up the warps.
  uint32_t* deck = task.is_long && peers.on_one_gpu ? &link.control(rank).deck : nullptr;
  InPlace{task, buffers, rank, __syncthreads_or(factor != 1) != 0, deck}.run_for(rank);
  link.begin_step();
  return link.meet(true);
}

// Registered memory on the `peer` route. The ranks say where their buffers are, each does its part
// of the work on all of them, and they say that they are done.
TUTTI_KERNEL void tutti_direct(const __grid_constant__ Task task,
                               const __grid_constant__ Peers peers,
                               const __grid_constant__ Views views) {
  await_previous_kernel();
  Link link(task, peers);
  link.begin_step();
  const uint32_t first_step = link.step();
  const bool starts = !link.has_given_up();
  link.finish(starts && run_direct(task, peers, views, link), [&] {
    if (starts) revoke_access(task, link, peers.rank, first_step);
    // A block that has started cannot tell which tiles are missing. If none starts, they share.
    const Range all{0, task.geometry.bytes};
    poison_output(task, peers.rank, starts ? all : all.share(blockIdx.x, gridDim.x, 128));
  });
}

}  // namespace

void load_direct_kernel() { load(tutti_direct); }

void launch_direct(const Task& task, const Peers& peers, const Views& views, unsigned blocks,
                   cudaStream_t stream) {
  launch<tutti_direct>({blocks, !task.is_long}, stream, task, peers, views);
}

}  // namespace tutti::cuda
