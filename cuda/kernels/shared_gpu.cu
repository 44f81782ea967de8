#include "cuda/kernels/primitives/launch.cuh"
#include "cuda/kernels/zero_copy.cuh"

namespace tutti::cuda {
namespace {

__device__ auto on_this_gpu(uint64_t& word) {
  return ::cuda::atomic_ref<uint64_t, ::cuda::thread_scope_device>(word);
}

// Block 0 fetches the ranks' notes from the host for all blocks, and checks their stamps.
__device__ void open_step(const Task& task, const Service& service) {
  Control& control = *service.control;
  const int peer = threadIdx.x;
  bool disputed = false;
  if (peer < task.geometry.ranks) {
    const auto* halves =
        reinterpret_cast<const uint4*>(&service.lobby->notes[service.step % Lobby::kNotes][peer]);
    const auto note = bits_as<Mail>(Lanes<uint4, 2>{{__ldcv(halves), __ldcv(halves + 1)}});
    control.mail[0][0][peer] = note;
    disputed = note.header != task.stamp;
  }
  bool refuses = disputed;
  if (peer == kLanes) {
    // A rank that fails sets `failed` and then reads `serving`, so one of the two sees the other.
    Lobby& lobby = *service.lobby;
    if (service.piece == 0) {
      shared(lobby.serving.value).store(service.step, memory_order_relaxed);
      ::cuda::atomic_thread_fence(::cuda::memory_order_seq_cst, ::cuda::thread_scope_system);
    }
    refuses = shared(lobby.failed.value).load(memory_order_relaxed) != 0;
    if (refuses) shared(lobby.serving.value).store(0, memory_order_relaxed);
  }
  // The stream must not drain before this rank's host knows of the failure.
  for (Patience patience(task, control, 0);
       refuses && patience.holds(disputed ? peer : 0, disputed);) {
  }
  __syncthreads();
  if (peer == 0) on_this_gpu(control.opened).store(service.step, memory_order_release);
}

// The `shared-gpu` route: rank 0 does everybody's work. Its stream has waited for them to arrive.
TUTTI_KERNEL void tutti_service(const __grid_constant__ Task task,
                                const __grid_constant__ Service service,
                                const __grid_constant__ Views views) {
  __shared__ Buffers buffers;
  Control& control = *service.control;
  const int peer = threadIdx.x;
  await_previous_kernel();
  if (blockIdx.x == 0) open_step(task, service);
  while (peer == 0 && on_this_gpu(control.opened).load(memory_order_acquire) != service.step) {
  }
  __syncthreads();

  const bool serves = control.gave_up == 0;
  double factor = 1;
  if (peer < task.geometry.ranks) {
    const Mail& note = control.mail[0][0][peer];
    buffers.in[peer] = views.in[peer] + note.in;
    buffers.out[peer] = views.out[peer] + note.out;
    buffers.factors[peer] = factor = note.factor;
  }
  const bool scaled = __syncthreads_or(factor != 1) != 0;
  uint32_t* deck = task.is_long ? &control.deck : nullptr;
  if (serves) InPlace{task, buffers, 0, scaled, deck, service.at, service.piece}.run_for(-1);

  if (!is_last_to_finish(control)) return;
  __threadfence_system();
  for (int rank = 0; serves && rank < task.geometry.ranks; ++rank) {
    shared(service.lobby->served[rank].value).store(service.step, memory_order_relaxed);
  }
  if (!serves) shared(service.lobby->serving.value).store(0, memory_order_relaxed);
  if (task.ticket != 0) shared(task.status->done).store(task.ticket, memory_order_relaxed);
}

}  // namespace

void load_service_kernel() { load(tutti_service); }

void launch_service(const Task& task, const Service& service, const Views& views, unsigned blocks,
                    cudaStream_t stream) {
  launch<tutti_service>({blocks}, stream, task, service, views);
}

}  // namespace tutti::cuda
