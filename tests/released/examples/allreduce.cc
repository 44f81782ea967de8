// The smallest allreduce: mpirun -np 4 example-allreduce

#include <cstdio>
#include <vector>

#include <tutti/tutti.h>

int main() {
  auto comm = tutti::Communicator::from_environment();
  std::vector<float> values{1.0F, static_cast<float>(comm.rank())};
  comm.allreduce(values);
  std::printf("rank %d: %g ranks, whose numbers add up to %g\n", comm.rank(), values[0], values[1]);
}
