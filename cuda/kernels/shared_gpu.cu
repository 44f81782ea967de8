#include "cuda/kernels/primitives/launch.cuh"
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
__device__ void open_step(const CollArgs& args, const SharedGpuStep& gpu_step) {
  Control& control = *gpu_step.control;
  const int peer = threadIdx.x;
  bool mismatched = false;
  if (peer < args.shape.ranks) {
    const auto* halves = reinterpret_cast<const uint4*>(
        &gpu_step.host_control->descriptors[gpu_step.step % SharedGpuControl::kDescriptors][peer]);
    // __ldcv reads past the caches, which may hold the ring entry's previous descriptor.
    const auto descriptor =
        bits_as<SyncFlag>(Array<uint4, 2>{{__ldcv(halves), __ldcv(halves + 1)}});
    control.sync_flag[0][0][peer] = descriptor;
    mismatched = descriptor.header != args.signature;
  }
  bool must_give_up = mismatched;
  if (peer == kWarpSize) {
    // This thread sets `running`, fences, and reads `failed`. A failing host sets `failed`, fences,
    // and reads `running`. At least one sees the other's store, so either the kernel leaves the
    // registered buffers alone, or the host waits for the kernel.
    SharedGpuControl& host_control = *gpu_step.host_control;
    if (gpu_step.chunk_bytes == 0) {
      system_atomic(host_control.running.value).store(gpu_step.step, memory_order_relaxed);
      ::cuda::atomic_thread_fence(::cuda::memory_order_seq_cst, ::cuda::thread_scope_system);
    }
    must_give_up = system_atomic(host_control.failed.value).load(memory_order_relaxed) != 0;
    if (must_give_up) system_atomic(host_control.running.value).store(0, memory_order_relaxed);
  }
  // Stalls until the host aborts the call. A kernel that ended earlier would look like a success.
  for (SpinGuard guard(args, control, 0);
       must_give_up && guard.keep_waiting(mismatched ? peer : 0, mismatched);) {
  }
  // The barrier and the release publish the descriptors and `gave_up` to the other blocks.
  __syncthreads();
  if (peer == 0) device_atomic(control.opened).store(gpu_step.step, memory_order_release);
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
  Control& control = *gpu_step.control;
  const int peer = threadIdx.x;
  pdl_wait();
  if (blockIdx.x == 0) open_step(args, gpu_step);
  while (peer == 0 && device_atomic(control.opened).load(memory_order_acquire) != gpu_step.step) {
  }
  __syncthreads();  // Passes on to the whole block what thread 0 has acquired.

  const bool proceeds = control.gave_up == 0;
  double factor = 1;
  if (peer < args.shape.ranks) {
    const SyncFlag& descriptor = control.sync_flag[0][0][peer];
    state.in[peer] = peer_ptrs.in[peer] + descriptor.in;
    state.out[peer] = peer_ptrs.out[peer] + descriptor.out;
    state.factors[peer] = factor = descriptor.factor;
  }
  const bool scaled = __syncthreads_or(factor != 1) != 0;  // Also publishes `state`.
  uint32_t* tile_counter = args.is_long ? &control.tile_counter : nullptr;
  if (proceeds)
    ZeroCopy{args, state, 0, scaled, tile_counter, gpu_step.at, gpu_step.chunk_bytes}.run_for(
        ZeroCopy::kAllRanks);

  if (!is_last_to_finish(control)) return;
  // One fence publishes the grid's output for all the stores below. After a failure the ranks'
  // `done` stays as it is, and each rank's host unblocks its own stream.
  __threadfence_system();
  for (int rank = 0; proceeds && rank < args.shape.ranks; ++rank) {
    system_atomic(gpu_step.host_control->done[rank].value)
        .store(gpu_step.step, memory_order_relaxed);
  }
  if (!proceeds) system_atomic(gpu_step.host_control->running.value).store(0, memory_order_relaxed);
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
