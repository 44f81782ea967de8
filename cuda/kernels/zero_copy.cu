#include "cuda/kernels/primitives/block_sync.cuh"
#include "cuda/kernels/primitives/launch.cuh"
#include "cuda/kernels/primitives/poison.cuh"
#include "cuda/kernels/zero_copy.cuh"
#include "cuda/kernels/zero_copy.h"

namespace tutti::cuda {
namespace {

// A block that gives up must not let its buffers go while the same block of another rank may still
// use them. It takes back its posts, which stops those that have yet to start, and waits for those
// that are at work. `step` is the call's first.
__device__ __forceinline__ void revoke_access(const CollArgs& args, const BlockSync& sync, int rank,
                                              uint32_t step) {
  // A peer that has missed the revocation had posted before it, and that post arrives in this time.
  constexpr uint64_t kTimeToArrive = 1'000'000;
  // For a peer that died at work. It allows 1 GB/s.
  const uint64_t time_to_work = 300'000'000 + args.shape.whole_bytes();
  const int peer = threadIdx.x;
  const uint64_t start = nanoseconds();
  const auto posted = [&](uint32_t at) {
    return shared(sync.sync_flag(rank, peer, at).header).load(memory_order_acquire);
  };
  bool never_came = false;
  if (sync.serves_a_peer()) {
    for (const uint32_t at : {step, step + 1})
      shared(sync.sync_flag(peer, rank, at).header).store(~sync.header(step), memory_order_release);
    while (nanoseconds() - start < kTimeToArrive) {
    }
    const uint64_t seen = posted(step);
    const auto seen_step = static_cast<uint32_t>(seen >> 32);
    never_came = seen != sync.header(step) && seen_step != ~step && seen_step != step + 2;
  }
  // Nobody starts before all have come.
  if (__syncthreads_or(never_came) != 0) return;
  while (sync.serves_a_peer() && posted(step) == sync.header(step) &&
         posted(step + 1) != sync.header(step + 1) && nanoseconds() - start < time_to_work) {
  }
  __syncthreads();
}

// False if the call is given up.
__device__ __forceinline__ bool run_zero_copy(const CollArgs& args, const Peers& peers,
                                              const PeerPtrs& peer_ptrs, BlockSync& sync) {
  __shared__ Buffers buffers;
  const int rank = peers.rank;
  const int peer = threadIdx.x;
  if (sync.serves_a_peer()) {
    SyncFlag& sync_flag = sync.sync_flag(peer, rank);
    sync_flag.in = args.in - peer_ptrs.in[rank];
    sync_flag.out = args.out - peer_ptrs.out[rank];
    sync_flag.factor = args.factor;
  }
  if (!sync.barrier(true)) return false;

  double factor = peer == rank ? args.factor : 1;
  bool is_revoked = false;
  if (sync.serves_a_peer()) {
    SyncFlag& sync_flag = sync.sync_flag(rank, peer);
    // The peer may have given up while this block waited for a third.
    is_revoked = shared(sync_flag.header).load(memory_order_relaxed) != sync.header(sync.step());
    buffers.in[peer] = peer_ptrs.in[peer] + sync_flag.in;
    buffers.out[peer] = peer_ptrs.out[peer] + sync_flag.out;
    factor = sync_flag.factor;
  }
  // The stream must not drain before this rank's host knows of the failure.
  for (SpinGuard guard = sync.guard(); is_revoked && guard.keep_waiting(peer);) {
  }
  if (__syncthreads_or(is_revoked) != 0) return false;
  if (peer < kMaxLocalRanks) buffers.factors[peer] = factor;
  // Between GPUs the link is the limit, and drawing would only hold up the warps.
  uint32_t* tile_counter =
      args.is_long && peers.on_one_gpu ? &sync.control(rank).tile_counter : nullptr;
  ZeroCopy{args, buffers, rank, __syncthreads_or(factor != 1) != 0, tile_counter}.run_for(rank);
  sync.begin_step();
  return sync.barrier(true);
}

// Registered memory on the `peer` route. The ranks say where their buffers are, each does its part
// of the work on all of them, and they say that they are done.
TUTTI_KERNEL void tutti_zero_copy(const __grid_constant__ CollArgs args,
                                  const __grid_constant__ Peers peers,
                                  const __grid_constant__ PeerPtrs peer_ptrs) {
  pdl_wait();
  BlockSync sync(args, peers);
  sync.begin_step();
  const uint32_t first_step = sync.step();
  const bool starts = !sync.has_given_up();
  sync.finish(starts && run_zero_copy(args, peers, peer_ptrs, sync), [&] {
    if (starts) revoke_access(args, sync, peers.rank, first_step);
    // A block that has started cannot tell which tiles are missing. If none starts, they share.
    const Range all{0, args.shape.bytes};
    poison_output(args, peers.rank, starts ? all : all.shard(blockIdx.x, gridDim.x, 128));
  });
}

}  // namespace

void load_zero_copy_kernel() { load(tutti_zero_copy); }

void launch_zero_copy(const CollArgs& args, const Peers& peers, const PeerPtrs& peer_ptrs,
                      unsigned blocks, cudaStream_t stream) {
  launch<tutti_zero_copy>({blocks, !args.is_long}, stream, args, peers, peer_ptrs);
}

}  // namespace tutti::cuda
