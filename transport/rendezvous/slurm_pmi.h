#pragma once

// Shares the PMI server of `srun --mpi=pmi2` with the program's MPI library. Unlike Hydra, that
// server answers only the first "init" of a task, so whoever came second would wait for ever.

namespace tutti {

// Whether the MPI library has sent that "init". Throws `unsupported` if it chose PMI-2, whose wire
// format the server then expects from everybody.
bool has_mpi_initialized_pmi();

// Replaces the descriptor `socket` by a relay to it, which answers "init" itself and passes all
// else on. The relay is a thread that lasts as long as the connection.
void relay_all_but_init(int socket);

}  // namespace tutti
