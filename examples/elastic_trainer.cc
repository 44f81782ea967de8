// A trainer on a grid of row and column groups, whose rank 0 is killed in mid-run. The others form
// a new grid, and reach the same loss:
// mpirun --enable-recovery -np 4 example-elastic_trainer

#include <csignal>
#include <cstdio>

#include "model.h"

// The squarest grid that holds all ranks.
static int row_length(int ranks) {
  int length = static_cast<int>(std::sqrt(ranks));
  while (ranks % length != 0) --length;
  return length;
}

int main() {
  auto world = tutti::Communicator::from_environment();
  const bool is_victim = world.rank() == 0 && world.size() > 1;
  std::vector<double> weights = random_weights(world.rank());

  for (int step = 0; step <= kSteps;) {
    try {
      auto row = world.split(world.rank() / row_length(world.size()));
      auto column = world.split(world.rank() % row_length(world.size()));
      // Some ranks may have finished the step in which others failed, so all take rank 0's state.
      std::vector<double> state = weights;
      state.push_back(step);
      world.broadcast(state, /*root=*/0);
      step = static_cast<int>(state.back());
      weights.assign(state.begin(), state.end() - 1);

      for (; step <= kSteps; ++step) {
        if (is_victim && step == 150) (void)std::raise(SIGKILL);
        Gradient gradient = compute_gradient(weights, step, world.rank(), world.size());
        row.allreduce_batch({gradient.values, gradient.loss});
        column.allreduce_batch({gradient.values, gradient.loss}, {.scale = 1.0 / kBatch});
        sgd_step(weights, gradient);
        if (world.rank() == 0 && step % 100 == 0)
          std::printf("step %3d  loss %.8f\n", step, gradient.loss);
        (void)std::fflush(stdout);
      }
    } catch (const tutti::Error& error) {
      if (error.code() != tutti::ErrorCode::peer_lost) throw;
      world = world.shrink();
      if (world.rank() == 0)
        std::printf("%s\ngoing on with %d ranks\n", error.what(), world.size());
    }
  }
}
