#pragma once

// Detects the launcher (torchrun, mpirun, Hydra, srun and others) from its environment variables.

#include "transport/rendezvous/rendezvous.h"

namespace tutti {

// This process's rank, the size of its job, and how to open the job's rendezvous.
struct LaunchInfo {
  int rank = 0;
  int size = 1;
  std::function<std::unique_ptr<Rendezvous>(const BootstrapArgs&)> open_bootstrap{};
  std::string warning{};  // Set if the process is alone, though an outer launcher started several.
};

// With no launcher, the process is rank 0 of 1. Throws `invalid_argument` if the variables are
// incomplete or wrong. Asks the launcher for the size of the job if no variable gives it.
LaunchInfo launch_info_from_environment();

}  // namespace tutti
