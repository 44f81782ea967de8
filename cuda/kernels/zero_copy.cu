#include "cuda/kernels/primitives/block_sync.cuh"
#include "cuda/kernels/primitives/launch.cuh"
#include "cuda/kernels/primitives/poison.cuh"
#include "cuda/kernels/zero_copy.cuh"
#include "cuda/kernels/zero_copy.h"

namespace tutti::cuda {
namespace {

// After a failure the user may free this rank's buffers, so a block must not end while the same
// block of another rank may still use them. The block overwrites its signals with an invalid
// header, which stops the peers that have yet to start, and waits for those that are at work.
// `step` is the call's first.
__device__ __forceinline__ void revoke_access(const CollArgs& args, const BlockSync& sync, int rank,
                                              uint32_t step) {
  // In nanoseconds. A peer that misses the revocation has sent its own signal before, and that
  // signal arrives within this time.
  constexpr uint64_t kTimeToArrive = 1'000'000;
  // Bounds the wait for a peer that died at work: 300 ms, and the time for the data at 1 GB/s.
  const uint64_t time_to_work = 300'000'000 + args.shape.whole_bytes();
  const int peer = threadIdx.x;
  const uint64_t start = nanoseconds();
  const auto header_from_peer = [&](uint32_t at) {
    return system_atomic(sync.sync_flag(rank, peer, at).header).load(memory_order_acquire);
  };
  bool never_arrived = false;
  if (sync.has_peer()) {
    for (const uint32_t at : {step, step + 1})
      system_atomic(sync.sync_flag(peer, rank, at).header)
          .store(~sync.header(step), memory_order_release);
    while (nanoseconds() - start < kTimeToArrive) {
    }
    const uint64_t seen = header_from_peer(step);
    const auto seen_step = static_cast<uint32_t>(seen >> 32);
    // A peer that arrived shows its signal, its own revocation, or the signal of its next call.
    never_arrived = seen != sync.header(step) && seen_step != ~step && seen_step != step + 2;
  }
  // No rank starts before all have arrived, so if one has not, none uses the buffers.
  if (__syncthreads_or(never_arrived) != 0) return;
  // Waits until the peer signals the end of its work, revokes, or goes on to its next call.
  while (sync.has_peer() && header_from_peer(step) == sync.header(step) &&
         header_from_peer(step + 1) != sync.header(step + 1) &&
         nanoseconds() - start < time_to_work) {
  }
  __syncthreads();  // No thread poisons the output while a peer may still write it.
}

// Phases 1 to 3 of tutti_zero_copy. Returns false if the call is given up.
__device__ __forceinline__ bool run_zero_copy(const CollArgs& args, const Peers& peers,
                                              const PeerPtrs& peer_ptrs, uint32_t* tile_counter,
                                              BlockSync& sync) {
  __shared__ ZeroCopyState state;
  const int rank = peers.rank;
  const int peer = threadIdx.x;
  if (sync.has_peer()) {
    SyncFlag& sync_flag = sync.sync_flag(peer, rank);
    sync_flag.in = args.in - peer_ptrs.in[rank];
    sync_flag.out = args.out - peer_ptrs.out[rank];
    sync_flag.factor = args.factor;
  }
  // Publishes the offsets, and that this rank's input is ready and its output free to be written.
  if (!sync.barrier()) return false;

  double factor = peer == rank ? args.factor : 1;
  bool is_revoked = false;
  if (sync.has_peer()) {
    SyncFlag& sync_flag = sync.sync_flag(rank, peer);
    // The peer may have given up while this block waited for a third rank.
    is_revoked =
        system_atomic(sync_flag.header).load(memory_order_relaxed) != sync.header(sync.step());
    state.in[peer] = peer_ptrs.in[peer] + sync_flag.in;
    state.out[peer] = peer_ptrs.out[peer] + sync_flag.out;
    factor = sync_flag.factor;
  }
  // Stalls until the host aborts the call. A kernel that ended earlier would look like a success.
  for (SpinGuard guard = sync.guard(); is_revoked && guard.keep_waiting(peer);) {
  }
  if (__syncthreads_or(is_revoked) != 0) return false;
  if (peer == rank) state.out[rank] = args.out;
  if (peer < kMaxLocalRanks) state.factors[peer] = factor;
  // __syncthreads_or also publishes `state` to the block.
  ZeroCopy{args,         state, rank, __syncthreads_or(factor != 1) != 0,
           tile_counter, 0,     0,    peers.on_one_gpu()}
      .run_for(rank);
  sync.begin_step();
  // Publishes this block's stores to all outputs, and that it has finished reading the inputs.
  return sync.barrier();
}

// A collective on registered memory on the `peer` route. Each block:
//   1. tells the other ranks where this rank's buffers are, and waits at a barrier for theirs;
//   2. does its share of this rank's work, directly on all ranks' buffers;
//   3. waits at a second barrier until the other ranks have finished with this rank's buffers;
//   4. if a wait was given up, revokes access to the buffers and fills the output with NaN;
//   5. counts itself finished. The last block reports completion to the host.
TUTTI_KERNEL void tutti_zero_copy(const __grid_constant__ CollArgs args,
                                  const __grid_constant__ Peers peers,
                                  const __grid_constant__ PeerPtrs peer_ptrs,
                                  uint32_t* tile_counter) {
  pdl_wait();
  BlockSync sync(args, peers);
  sync.begin_step();
  const uint32_t first_step = sync.step();
  const bool starts = !sync.has_given_up();
  sync.finish(starts && run_zero_copy(args, peers, peer_ptrs, tile_counter, sync), [&] {
    if (starts) revoke_access(args, sync, peers.rank, first_step);
    // A block that has started cannot tell which tiles are missing, so it poisons the whole output.
    // After an earlier failure no block starts, and the blocks divide the output.
    const Range all{0, args.shape.bytes};
    poison_output(args, peers.rank, starts ? all : all.shard(blockIdx.x, gridDim.x, kGpuCacheLine));
  });
}

}  // namespace

void load_zero_copy_kernel() { load<tutti_zero_copy>(); }

void launch_zero_copy(const CollArgs& args, const Peers& peers, const PeerPtrs& peer_ptrs,
                      uint32_t* tile_counter, unsigned blocks, cudaStream_t stream) {
  launch<tutti_zero_copy>({blocks, !args.is_long, !peers.on_one_gpu()}, stream, args, peers,
                          peer_ptrs, tile_counter);
}

}  // namespace tutti::cuda
