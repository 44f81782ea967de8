#pragma once

#include <optional>
#include <string>

namespace tutti {

// What the environment says about this process's place in a job.
struct Placement {
  int rank = 0;
  int size = 1;
  std::optional<std::string> rendezvous;  // Without one, a job of several ranks meets through PMIx.
};

// Throws `invalid_argument` when the variables are incomplete or wrong.
Placement placement_from_environment();

}  // namespace tutti
