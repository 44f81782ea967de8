#include "transport/rendezvous/launcher.h"

#include <array>
#include <climits>

#include "core/error.h"
#include "core/settings.h"
#include "transport/rendezvous/torch_store.h"

namespace tutti {
namespace {

using RendezvousFactory = decltype(LaunchInfo::open_bootstrap);

// Each of these returns an empty function if the launcher offers no rendezvous.

RendezvousFactory no_factory() { return {}; }

RendezvousFactory torchrun_factory() {
  const auto host = variable("MASTER_ADDR");
  const auto port = variable("MASTER_PORT");
  if (variable("TORCHELASTIC_USE_AGENT_STORE") != "True" || !host || !port) return {};
  return [host,
          number = parse_integer("MASTER_PORT", *port, 1, 65535)](const BootstrapArgs& bootstrap) {
    return store_rendezvous(bootstrap, TorchStore::connect(bootstrap, *host, number));
  };
}

RendezvousFactory pmix_factory() { return pmix_rendezvous; }

RendezvousFactory pmi_factory() {
  const auto socket = variable("PMI_FD");
  if (!socket) return {};
  return [number = parse_integer("PMI_FD", *socket, 0, INT_MAX)](const BootstrapArgs& bootstrap) {
    return pmi_rendezvous(bootstrap, number);
  };
}

RendezvousFactory slurm_factory() {
  if (variable("PMIX_NAMESPACE")) return pmix_rendezvous;
  // Without PMIx, the ranks of a one-node step can still use a Unix socket named after the step.
  if (variable("SLURM_STEP_NUM_NODES") != "1") return {};
  const std::string step = fmt::format("{} {}.{}", geteuid(), variable("SLURM_JOB_ID").value_or(""),
                                       variable("SLURM_STEP_ID").value_or(""));
  return [step](const BootstrapArgs& bootstrap) {
    return socket_rendezvous(bootstrap, {Address::local(std::hash<std::string>()(step))});
  };
}

struct Launcher {
  const char* rank_variable;
  const char* size_variable;
  RendezvousFactory (*find_factory)();
  const char* hint;  // Ends the error message for a launcher that offers no rendezvous.
};

// Launchers nest, as with torchrun under srun, so the first row whose variables are set gives every
// value.
constexpr std::array<Launcher, 5> kLaunchers{{
    {"TUTTI_RANK", "TUTTI_SIZE", no_factory, ""},
    {"RANK", "WORLD_SIZE", torchrun_factory, " (not at MASTER_PORT), or start them with torchrun"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", pmix_factory, ""},
    {"PMI_RANK", "PMI_SIZE", pmi_factory, ""},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", slurm_factory,
     ", or give srun --mpi=pmix or --mpi=pmi2"},
}};

}  // namespace

LaunchInfo launch_info_from_environment() {
  if (variable("TUTTI_RANK").has_value() != variable("TUTTI_SIZE").has_value()) {
    throw_invalid("only one of TUTTI_RANK and TUTTI_SIZE is set; set both");
  }
  LaunchInfo info{.open_bootstrap = [](const BootstrapArgs&) { return single_rank_rendezvous(); }};
  for (const Launcher& launcher : kLaunchers) {
    const auto rank = variable(launcher.rank_variable);
    const auto size = variable(launcher.size_variable);
    if (!rank || !size) continue;
    info.size = parse_integer(launcher.size_variable, *size, 1, kMaxRanks);
    info.rank = parse_integer(launcher.rank_variable, *rank, 0, info.size - 1);
    if (const auto url = variable("TUTTI_RENDEZVOUS"))
      info.open_bootstrap = [url](const BootstrapArgs& bootstrap) {
        return open_rendezvous(bootstrap, *url);
      };
    else if (info.size > 1)
      info.open_bootstrap = launcher.find_factory();
    if (!info.open_bootstrap) {
      throw_invalid(
          "{} is {}, but the ranks have nowhere to meet: set TUTTI_RENDEZVOUS to "
          "file:///directory or tcp://host:port{}",
          launcher.size_variable, info.size, launcher.hint);
    }
    break;
  }
  return info;
}

}  // namespace tutti
