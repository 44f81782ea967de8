#include "cuda/kernels/in_place.cuh"
#include "cuda/kernels/launch.cuh"

namespace tutti::cuda {
namespace {

// The `shared-gpu` route: rank 0 does everybody's work. Its stream has waited for them to arrive.
TUTTI_KERNEL void tutti_service(const __grid_constant__ Task task, const __grid_constant__ Service service, const __grid_constant__ Views views) {
  __shared__ Buffers buffers;
  const int peer = threadIdx.x;
  const auto has_failed = [&] { return shared(service.lobby->failed.value).load(memory_order_relaxed) != 0; };
  Mail note{task.stamp, 0, 0, peer == 0 ? task.factor : 1};
  if (peer > 0 && peer < task.geometry.ranks) {
    const auto* halves = reinterpret_cast<const uint4*>(&service.lobby->notes[service.step % Lobby::kNotes][peer]);
    note = bits_as<Mail>(Lanes<uint4, 2>{{__ldcv(halves), __ldcv(halves + 1)}});
    buffers.in[peer] = views.in[peer] + note.in;
    buffers.out[peer] = views.out[peer] + note.out;
  }
  if (peer < kMostLocalRanks) buffers.factors[peer] = note.factor;
  const bool disputed = note.header != task.stamp;
  const bool refuses = disputed || (peer == 32 && has_failed());
  // The stream must not drain before this rank's host knows of the failure.
  for (Patience patience(task, 0); refuses && patience.holds(disputed ? peer : 0, disputed);) {
  }

  const bool serves = __syncthreads_or(refuses) == 0;
  if (serves) {
    InPlace{task, buffers, 0, __syncthreads_or(note.factor != 1) != 0, service.at, service.piece}.run_for(-1);
  }
  if (!is_last_to_finish(*service.control)) return;
  __threadfence_system();
  // Another block may have seen the failure, and left its part undone.
  const bool served = serves && (gridDim.x == 1 || !has_failed());
  for (Patience patience(task, 0); serves && !served && patience.holds(0);) {
  }
  for (int rank = 0; served && rank < task.geometry.ranks; ++rank) {
    shared(service.lobby->served[rank].value).store(service.step, memory_order_relaxed);
  }
  if (task.ticket != 0) shared(task.status->done).store(task.ticket, memory_order_relaxed);
}

}  // namespace

void load_service_kernel() { load(tutti_service); }

void launch_service(const Task& task, const Service& service, const Views& views, unsigned blocks, cudaStream_t stream) {
  launch(tutti_service, blocks, stream, task, service, views);
}

}  // namespace tutti::cuda
