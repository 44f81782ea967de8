// Takes the steps that its arguments name, so that tests can try them in any order under any
// launcher. The tests compile it with that launcher's MPI, and without any.

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include <tutti/tutti.h>
#ifndef WITHOUT_MPI
#include <tutti/mpi.h>
#endif

namespace {

void check_sum(tutti::Communicator comm, int step) {
  std::vector<int> sum{comm.rank() + step};
  comm.allreduce(sum);
  if (sum[0] != comm.size() * (comm.size() - 1) / 2 + comm.size() * step) std::abort();
  std::printf("step %d: rank %d of %d\n", step, comm.rank(), comm.size());
}

void take(const std::string& name, int step) {
  if (name == "connect") check_sum(tutti::Communicator::from_environment(), step);
  if (name == "_exit") _exit(0);
#ifndef WITHOUT_MPI
  if (name == "mpi-connect") check_sum(tutti::mpi::connect(MPI_COMM_WORLD), step);
  if (name == "init") MPI_Init(nullptr, nullptr);
  if (name == "finalize") {
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
  }
#endif
}

}  // namespace

int main(int argc, char** argv) {
  alarm(240);
  for (int step = 1; step < argc; ++step) {
    try {
      take(argv[step], step);
    } catch (const tutti::Error& error) {
      std::printf("step %d failed: %s\n", step, error.what());
    }
    (void)std::fflush(stdout);
  }
}
