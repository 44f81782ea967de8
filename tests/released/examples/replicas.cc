// One process drives all its GPUs, with a buffer on each: mpirun -np 2 example-replicas

#include <cstdio>
#include <vector>

#include <tutti/cuda.h>
#include <tutti/tutti.h>

namespace cu = tutti::cuda;

int main() {
  auto comm = tutti::Communicator::from_environment();
  const std::vector<float> ones(1 << 20, 1.0F);
  cu::DeviceStreams streams;
  std::vector<cu::DeviceBuffer<float>> gradients;
  std::vector<tutti::Replica> replicas;
  for (int device = 0; device < std::max(cu::device_count(), 1); ++device) {
    auto& buffer = gradients.emplace_back(ones.size(), device);
    cu::copy_to_device(buffer.data(), ones.data(), ones.size(), streams[device]);
    replicas.push_back({buffer, streams[device]});
  }

  comm.allreduce_multi(replicas).wait();

  float total = 0;
  cu::copy_to_host(&total, gradients.back().data(), 1);
  std::printf("rank %d: %g buffers in all\n", comm.rank(), total);
}
