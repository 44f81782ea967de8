#pragma once

#include "transport/rendezvous/rendezvous.h"

namespace tutti {

// What the environment says about this process's place in a job.
struct LaunchInfo {
  int rank = 0;
  int size = 1;
  std::function<std::unique_ptr<Rendezvous>(const BootstrapArgs&)> open_bootstrap;
};

// Throws `invalid_argument` when the variables are incomplete or wrong.
LaunchInfo launch_info_from_environment();

}  // namespace tutti
