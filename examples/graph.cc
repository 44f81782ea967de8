// An allreduce on registered memory, captured once and replayed.
// mpirun -np 2 example-graph

#include <cstdio>

#include <tutti/cuda.h>
#include <tutti/tutti.h>

namespace cu = tutti::cuda;

int main() {
  auto comm = tutti::Communicator::from_environment();
  const int device = comm.rank() % std::max(cu::device_count(), 1);
  const cu::DeviceScope scope(device);
  const cu::Stream stream(device);

  comm.prepare({device});  // Device set-up is blocking, so it must precede the capture.
  const tutti::RegisteredMemory memory = comm.allocate(4 << 20, tutti::Location::device(device));
  auto* values = static_cast<float*>(memory.data());

  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  TUTTI_CHECK(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal));
  comm.allreduce(memory.as<float>(), {.stream = stream});
  TUTTI_CHECK(cudaStreamEndCapture(stream.get(), &graph));
  TUTTI_CHECK(cudaGraphInstantiate(&replay, graph));

  float value = 1;
  cu::copy_to_device(values, &value, 1, stream);
  for (int step = 0; step < 3; ++step) TUTTI_CHECK(cudaGraphLaunch(replay, stream.get()));
  cu::copy_to_host(&value, values, 1, stream);
  stream.synchronize();
  comm.check();
  std::printf("rank %d: %d cubed is %g\n", comm.rank(), comm.size(), value);

  TUTTI_CHECK(cudaGraphExecDestroy(replay));
  TUTTI_CHECK(cudaGraphDestroy(graph));
}
