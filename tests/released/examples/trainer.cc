// Data-parallel training: mpirun -np 3 example-trainer

#include <cstdio>

#include "model.h"

int main() {
  auto comm = tutti::Communicator::from_environment();

  // Each rank draws its own weights, and all start from rank 0's.
  std::vector<double> weights = draw_weights(comm.rank());
  comm.broadcast(weights, /*root=*/0);

  for (int step = 0; step <= kSteps; ++step) {
    const double loss = train(comm, weights, step);
    if (comm.rank() == 0 && step % 100 == 0) std::printf("step %3d  loss %.8f\n", step, loss);
  }
}
