#include "transport/rendezvous/launcher.h"

#include <array>
#include <climits>

#include "core/error.h"
#include "core/settings.h"
#include "transport/rendezvous/torch_store.h"

namespace tutti {
namespace {

using Meet = decltype(LaunchInfo::open_bootstrap);

// Each of these is empty where the launcher offers no way to meet.

Meet nowhere() { return {}; }

Meet through_torchrun() {
  const auto host = variable("MASTER_ADDR");
  const auto port = variable("MASTER_PORT");
  if (variable("TORCHELASTIC_USE_AGENT_STORE") != "True" || !host || !port) return {};
  return [host,
          number = parse_integer("MASTER_PORT", *port, 1, 65535)](const BootstrapArgs& bootstrap) {
    return store_rendezvous(bootstrap, TorchStore::connect(bootstrap, *host, number));
  };
}

Meet through_pmix() { return pmix_rendezvous; }

Meet through_pmi() {
  const auto socket = variable("PMI_FD");
  if (!socket) return {};
  return [number = parse_integer("PMI_FD", *socket, 0, INT_MAX)](const BootstrapArgs& bootstrap) {
    return pmi_rendezvous(bootstrap, number);
  };
}

Meet through_slurm() {
  if (variable("PMIX_NAMESPACE")) return pmix_rendezvous;
  if (variable("SLURM_STEP_NUM_NODES") != "1") return {};
  const std::string step = fmt::format("{} {}.{}", geteuid(), variable("SLURM_JOB_ID").value_or(""),
                                       variable("SLURM_STEP_ID").value_or(""));
  return [step](const BootstrapArgs& bootstrap) {
    return socket_rendezvous(bootstrap, {Address::local(std::hash<std::string>()(step))});
  };
}

struct Launcher {
  const char* rank;
  const char* size;
  Meet (*find_way)();
  const char* other_remedy;
};

// Launchers nest, so the first row that is present gives every value.
constexpr std::array<Launcher, 5> kLaunchers{{
    {"TUTTI_RANK", "TUTTI_SIZE", nowhere, ""},
    {"RANK", "WORLD_SIZE", through_torchrun, " (not at MASTER_PORT), or start them with torchrun"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", through_pmix, ""},
    {"PMI_RANK", "PMI_SIZE", through_pmi, ""},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", through_slurm,
     ", or give srun --mpi=pmix or --mpi=pmi2"},
}};

}  // namespace

LaunchInfo launch_info_from_environment() {
  if (variable("TUTTI_RANK").has_value() != variable("TUTTI_SIZE").has_value()) {
    throw_invalid("only one of TUTTI_RANK and TUTTI_SIZE is set; set both");
  }
  LaunchInfo placement{.open_bootstrap = [](const BootstrapArgs&) { return lone_rendezvous(); }};
  for (const Launcher& launcher : kLaunchers) {
    const auto rank = variable(launcher.rank);
    const auto size = variable(launcher.size);
    if (!rank || !size) continue;
    placement.size = parse_integer(launcher.size, *size, 1, kMaxRanks);
    placement.rank = parse_integer(launcher.rank, *rank, 0, placement.size - 1);
    if (const auto url = variable("TUTTI_RENDEZVOUS"))
      placement.open_bootstrap = [url](const BootstrapArgs& bootstrap) {
        return open_rendezvous(bootstrap, *url);
      };
    else if (placement.size > 1)
      placement.open_bootstrap = launcher.find_way();
    if (!placement.open_bootstrap) {
      throw_invalid(
          "{} is {}, but the ranks have nowhere to meet: set TUTTI_RENDEZVOUS to "
          "file:///directory or tcp://host:port{}",
          launcher.size, placement.size, launcher.other_remedy);
    }
    break;
  }
  return placement;
}

}  // namespace tutti
