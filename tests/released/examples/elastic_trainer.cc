// A trainer whose rank 0 is killed in mid-run. The others go on, and reach the same loss:
// mpirun --enable-recovery -np 4 example-elastic_trainer

#include <csignal>
#include <cstdio>

#include "model.h"

int main() {
  auto comm = tutti::Communicator::from_environment();
  const bool doomed = comm.rank() == 0 && comm.size() > 1;
  std::vector<double> weights = draw_weights(comm.rank());

  for (int step = 0; step <= kSteps;) {
    try {
      // Some ranks may have finished the step in which others failed, so all follow rank 0.
      std::vector<double> state = weights;
      state.push_back(step);
      comm.broadcast(state, /*root=*/0);
      step = static_cast<int>(state.back());
      weights.assign(state.begin(), state.end() - 1);

      for (; step <= kSteps; ++step) {
        if (doomed && step == 150) (void)std::raise(SIGKILL);
        const double loss = train(comm, weights, step);
        if (comm.rank() == 0 && step % 100 == 0) std::printf("step %3d  loss %.8f\n", step, loss);
        (void)std::fflush(stdout);
      }
    } catch (const tutti::Error& error) {
      if (error.code() != tutti::ErrorCode::peer_lost) throw;
      comm = comm.shrink();
      if (comm.rank() == 0) std::printf("%s\ngoing on with %d ranks\n", error.what(), comm.size());
    }
  }
}
