#include "cuda/kernels/primitives/launch.cuh"
#include "cuda/kernels/shared_gpu.h"
#include "cuda/kernels/zero_copy.cuh"

namespace tutti::cuda {
namespace {

__device__ auto on_this_gpu(uint64_t& word) {
  return ::cuda::atomic_ref<uint64_t, ::cuda::thread_scope_device>(word);
}

// Block 0 fetches the ranks' notes from the host for all blocks, and checks their signatures.
__device__ void open_step(const CollArgs& args, const SharedGpuStep& gpu_step) {
  Control& control = *gpu_step.control;
  const int peer = threadIdx.x;
  bool mismatched = false;
  if (peer < args.shape.ranks) {
    const auto* halves = reinterpret_cast<const uint4*>(
        &gpu_step.host_control->descriptors[gpu_step.step % SharedGpuControl::kDescriptors][peer]);
    const auto descriptor =
        bits_as<SyncFlag>(Array<uint4, 2>{{__ldcv(halves), __ldcv(halves + 1)}});
    control.sync_flag[0][0][peer] = descriptor;
    mismatched = descriptor.header != args.signature;
  }
  bool refuses = mismatched;
  if (peer == kWarpSize) {
    // A rank that fails sets `failed` and then reads `running`, so one of the two sees the other.
    SharedGpuControl& host_control = *gpu_step.host_control;
    if (gpu_step.chunk_bytes == 0) {
      shared(host_control.running.value).store(gpu_step.step, memory_order_relaxed);
      ::cuda::atomic_thread_fence(::cuda::memory_order_seq_cst, ::cuda::thread_scope_system);
    }
    refuses = shared(host_control.failed.value).load(memory_order_relaxed) != 0;
    if (refuses) shared(host_control.running.value).store(0, memory_order_relaxed);
  }
  // The stream must not drain before this rank's host knows of the failure.
  for (SpinGuard guard(args, control, 0);
       refuses && guard.keep_waiting(mismatched ? peer : 0, mismatched);) {
  }
  __syncthreads();
  if (peer == 0) on_this_gpu(control.opened).store(gpu_step.step, memory_order_release);
}

// The `shared-gpu` route: rank 0 does everybody's work. Its stream has waited for them to arrive.
TUTTI_KERNEL void tutti_shared_gpu(const __grid_constant__ CollArgs args,
                                   const __grid_constant__ SharedGpuStep gpu_step,
                                   const __grid_constant__ PeerPtrs peer_ptrs) {
  __shared__ Buffers buffers;
  Control& control = *gpu_step.control;
  const int peer = threadIdx.x;
  pdl_wait();
  if (blockIdx.x == 0) open_step(args, gpu_step);
  while (peer == 0 && on_this_gpu(control.opened).load(memory_order_acquire) != gpu_step.step) {
  }
  __syncthreads();

  const bool serves = control.gave_up == 0;
  double factor = 1;
  if (peer < args.shape.ranks) {
    const SyncFlag& descriptor = control.sync_flag[0][0][peer];
    buffers.in[peer] = peer_ptrs.in[peer] + descriptor.in;
    buffers.out[peer] = peer_ptrs.out[peer] + descriptor.out;
    buffers.factors[peer] = factor = descriptor.factor;
  }
  const bool scaled = __syncthreads_or(factor != 1) != 0;
  uint32_t* tile_counter = args.is_long ? &control.tile_counter : nullptr;
  if (serves)
    ZeroCopy{args, buffers, 0, scaled, tile_counter, gpu_step.at, gpu_step.chunk_bytes}.run_for(-1);

  if (!is_last_to_finish(control)) return;
  __threadfence_system();
  for (int rank = 0; serves && rank < args.shape.ranks; ++rank) {
    shared(gpu_step.host_control->done[rank].value).store(gpu_step.step, memory_order_relaxed);
  }
  if (!serves) shared(gpu_step.host_control->running.value).store(0, memory_order_relaxed);
  if (args.completion_id != 0)
    shared(args.status->done).store(args.completion_id, memory_order_relaxed);
}

}  // namespace

void load_shared_gpu_kernel() { load(tutti_shared_gpu); }

void launch_shared_gpu(const CollArgs& args, const SharedGpuStep& gpu_step,
                       const PeerPtrs& peer_ptrs, unsigned blocks, cudaStream_t stream) {
  launch<tutti_shared_gpu>({blocks}, stream, args, gpu_step, peer_ptrs);
}

}  // namespace tutti::cuda
