#include "transport/rendezvous/launcher.h"

#include <array>

#include "core/error.h"
#include "core/settings.h"

namespace tutti {
namespace {

struct Launcher {
  const char* rank;
  const char* size;
  bool has_pmix;
};

// Launchers nest, so the first row that is present gives every value.
constexpr std::array<Launcher, 5> kLaunchers{{
    {"TUTTI_RANK", "TUTTI_SIZE", false},
    {"RANK", "WORLD_SIZE", false},                           // torchrun
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", true},  // Open MPI
    {"PMI_RANK", "PMI_SIZE", false},                         // Hydra
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", false},         // srun
}};

}  // namespace

Placement placement_from_environment() {
  if (variable("TUTTI_RANK").has_value() != variable("TUTTI_SIZE").has_value()) {
    refuse("only one of TUTTI_RANK and TUTTI_SIZE is set; set both");
  }
  for (const Launcher& launcher : kLaunchers) {
    const auto rank = variable(launcher.rank);
    const auto size = variable(launcher.size);
    if (!rank || !size) continue;
    Placement placement;
    placement.size = parse_integer(launcher.size, *size, 1, kMaxRanks);
    placement.rank = parse_integer(launcher.rank, *rank, 0, placement.size - 1);
    placement.rendezvous = variable("TUTTI_RENDEZVOUS");
    if (placement.size > 1 && !placement.rendezvous && !launcher.has_pmix) {
      refuse(
          "{} is {}, but the ranks have nowhere to meet: set TUTTI_RENDEZVOUS to tcp://host:port "
          "or file:///directory",
          launcher.size, placement.size);
    }
    return placement;
  }
  return {};
}

}  // namespace tutti
