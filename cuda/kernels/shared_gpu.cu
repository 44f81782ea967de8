#include "cuda/kernels/primitives/launch.cuh"
#include "cuda/kernels/primitives/poison.cuh"
#include "cuda/kernels/shared_gpu.h"
#include "cuda/kernels/zero_copy.cuh"

namespace tutti::cuda {
namespace {

static_assert(
    kMaxLocalRanks <= kWarpSize,
    "in open_step, the first warp fetches the descriptors, and the second has other work");

// Atomic access to a word that only this GPU uses.
__device__ auto device_atomic(uint64_t& word) {
  return ::cuda::atomic_ref<uint64_t, ::cuda::thread_scope_device>(word);
}

// Block 0 copies the ranks' descriptors to device memory, so that only one block reads host memory.
// If a signature differs or a rank has failed, it waits for the abort, which sets `gave_up`.
__device__ void open_step(const CollArgs& args, const SharedGpuStep& gpu_step, uint64_t step) {
  SharedGpuState& control = *gpu_step.state;
  SharedGpuControl& host_control = *gpu_step.host_control;
  const int peer = threadIdx.x;
  bool mismatched = false;
  if (peer == 0) {
    control.descriptors[0] = {0, 0, 0, args.factor};
  } else if (peer < args.shape.ranks) {
    SharedGpuControl::Rank& theirs = host_control.ranks[peer];
    // The stream has waited for these. __ldcv reads past the caches, which may hold the last
    // step's.
    const auto* halves = reinterpret_cast<const uint4*>(&theirs.arrived);
    const auto descriptor =
        bits_as<SyncFlag>(Array<uint4, 2>{{__ldcv(halves), __ldcv(halves + 1)}});
    const auto arrival = bits_as<SharedGpuControl::Arrival>(descriptor.header);
    control.descriptors[peer] = arrival.has_descriptor ? descriptor : SyncFlag{0, 0, 0, 1};
    mismatched = arrival.signature != SharedGpuControl::Arrival{1, 0, args.signature}.signature;
  }
  bool must_give_up = mismatched;
  if (peer == kWarpSize) {
    // This thread sets `running`, fences, and reads `failed`. A failing host sets `failed`, fences,
    // and reads `running`. At least one sees the other's store, so either the kernel leaves the
    // registered buffers alone, or the host waits for the kernel.
    if (gpu_step.chunk_bytes == 0) {
      system_atomic(host_control.running).store(1, memory_order_relaxed);
      ::cuda::atomic_thread_fence(::cuda::memory_order_seq_cst, ::cuda::thread_scope_system);
    }
    must_give_up = system_atomic(host_control.failed).load(memory_order_relaxed) != 0;
    if (must_give_up) system_atomic(host_control.running).store(0, memory_order_relaxed);
  }
  // Stalls until the host aborts the call. A kernel that ended earlier would look like a success.
  for (SpinGuard guard(args, control, 0);
       must_give_up && guard.keep_waiting(mismatched ? peer : 0, mismatched);) {
  }
  // The barrier and the release publish the descriptors and `gave_up` to the other blocks.
  __syncthreads();
  if (peer == 0) device_atomic(control.opened).store(step, memory_order_release);
}

__device__ Range chunk_of_block(const CollArgs& args, const SharedGpuStep& gpu_step) {
  const Range chunk{gpu_step.at,
                    gpu_step.chunk_bytes > 0 ? gpu_step.chunk_bytes : args.shape.bytes};
  return chunk.shard(blockIdx.x, gridDim.x, kGpuCacheLine);
}

// One step of a collective on the `shared-gpu` route. Rank 0 launches it, after its stream has
// waited for all ranks to arrive, so the kernel waits for no other process.
//   1. Block 0 fetches and checks the ranks' descriptors, while the other blocks wait for it.
//   2. All blocks do all ranks' work, directly on the ranks' buffers.
//   3. The last block writes each rank's `done`, for which that rank's stream waits.
TUTTI_KERNEL void tutti_shared_gpu(const __grid_constant__ CollArgs args,
                                   const __grid_constant__ SharedGpuStep gpu_step,
                                   const __grid_constant__ PeerPtrs peer_ptrs) {
  __shared__ ZeroCopyState state;
  SharedGpuState& control = *gpu_step.state;
  const int peer = threadIdx.x;
  pdl_wait();
  const uint64_t step = __ldcg(&control.steps) + 1;
  if (blockIdx.x == 0) open_step(args, gpu_step, step);
  while (peer == 0 && device_atomic(control.opened).load(memory_order_acquire) != step) {
  }
  __syncthreads();  // Passes on to the whole block what thread 0 has acquired.

  const bool proceeds = control.gave_up == 0;
  double factor = 1;
  if (peer < args.shape.ranks) {
    const SyncFlag& descriptor = control.descriptors[peer];
    state.in[peer] = peer_ptrs.in[peer] + descriptor.in;
    state.out[peer] = peer_ptrs.out[peer] + descriptor.out;
    state.factors[peer] = factor = descriptor.factor;
  }
  const bool scaled = __syncthreads_or(factor != 1) != 0;  // Also publishes `state`.
  uint32_t* tile_counter = args.is_long ? &control.tile_counter : nullptr;
  if (proceeds)
    ZeroCopy{args, state, 0, scaled, tile_counter, gpu_step.at, gpu_step.chunk_bytes}.run_for(
        ZeroCopy::kAllRanks);
  else
    poison_output(args, 0, chunk_of_block(args, gpu_step));

  if (!is_last_to_finish(control)) return;
  // After a failure the ranks' flags stay as they are, and each rank's host unblocks its own
  // stream.
  SharedGpuControl& host_control = *gpu_step.host_control;
  control.steps = step;
  system_atomic(host_control.ending).store(args.sequence, memory_order_relaxed);
  for (int rank = 0; proceeds && rank < args.shape.ranks; ++rank)
    system_atomic(host_control.ranks[rank].arrived).store(0, memory_order_relaxed);
  // One fence publishes that, and the grid's output, for all the stores below.
  __threadfence_system();
  for (int rank = 1; proceeds && rank < args.shape.ranks; ++rank)
    system_atomic(host_control.ranks[rank].done.value).store(1, memory_order_relaxed);
  system_atomic(host_control.ending).store(0, memory_order_relaxed);
  system_atomic(host_control.steps).store(step, memory_order_relaxed);
  system_atomic(host_control.running).store(0, memory_order_relaxed);
  if (args.completion_id != 0)
    system_atomic(args.status->done).store(args.completion_id, memory_order_relaxed);
}

}  // namespace

void load_shared_gpu_kernel() { load<tutti_shared_gpu>(); }

void launch_shared_gpu(const CollArgs& args, const SharedGpuStep& gpu_step,
                       const PeerPtrs& peer_ptrs, unsigned blocks, cudaStream_t stream) {
  launch<tutti_shared_gpu>({blocks}, stream, args, gpu_step, peer_ptrs);
}

}  // namespace tutti::cuda
