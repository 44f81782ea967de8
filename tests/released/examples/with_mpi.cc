// tutti beside MPI, on some of its ranks: mpirun -np 4 example-with_mpi

#include <array>
#include <cstdio>

#include <tutti/mpi.h>

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);

  auto comm = tutti::mpi::connect(half);
  std::array sum{rank};
  comm.allreduce(sum);
  std::printf("rank %d: the %s ranks add up to %d\n", rank, rank % 2 == 0 ? "even" : "odd", sum[0]);

  MPI_Comm_free(&half);
  MPI_Finalize();
}
