// An allreduce between a kernel and a copy, on one stream: mpirun -np 2 example-streams

#include <cstdio>

#include <tutti/cuda.h>
#include <tutti/tutti.h>

namespace cu = tutti::cuda;

__global__ void fill(float* values, size_t count, float value) {
  cu::for_each_index(count, [=](size_t i) { values[i] = value; });
}

int main() {
  auto comm = tutti::Communicator::from_environment();
  const int device = comm.rank() % std::max(cu::device_count(), 1);
  const cu::DeviceScope scope(device);
  const cu::Stream stream(device);
  cu::DeviceBuffer<float> gradients(1 << 20, device);

  fill<<<cu::blocks_for(gradients.size(), 256), 256, 0, stream.get()>>>(
      gradients.data(), gradients.size(), comm.rank());
  TUTTI_CHECK_LAUNCH(stream.get());
  comm.allreduce(gradients, {.op = tutti::Op::avg, .stream = stream});  // Returns at once.

  float first = 0;
  cu::copy_to_host(&first, gradients.data(), 1, stream);
  stream.synchronize();
  comm.check();  // Only now is the result known to be good.
  std::printf("rank %d: the average rank is %g\n", comm.rank(), first);
}
