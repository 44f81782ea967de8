#pragma once

// What the program's MPI library, if it has one, has done with the launcher that tutti shares.

#include <cstdint>

namespace tutti {

enum class MpiState : uint8_t { absent, loaded, initialized };

// `initialized` also holds after MPI_Finalize.
MpiState mpi_state();
// The major version of the loaded Open MPI, or 0 for another MPI or none.
int open_mpi_version();
// Whether somebody has opened a session through Slurm's libpmi2.
bool is_pmi2_initialized();

}  // namespace tutti
