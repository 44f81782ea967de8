#include "transport/rendezvous/launcher.h"

#include <algorithm>
#include <array>
#include <climits>

#include "core/error.h"
#include "core/settings.h"
#include "transport/rendezvous/torch_store.h"

namespace tutti {
namespace {

using RendezvousFactory = decltype(LaunchInfo::open_bootstrap);

// Empty unless the variable holds a number. A name like RANK may mean something else entirely.
std::optional<int> number_in(const char* name) {
  const auto text = name != nullptr ? variable(name) : std::nullopt;
  try {
    return text ? std::optional(parse_integer(name, *text, 0, INT_MAX)) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

// Each of these returns an empty id if the launcher gives none.

LaunchId no_id() { return {}; }

LaunchId torchrun_id() {
  const auto run = variable("TORCHELASTIC_RUN_ID");
  const auto restarts = number_in("TORCHELASTIC_RESTART_COUNT");
  if (!run && !restarts) return {};
  const std::string series = "torchrun's run " + in_quotes(run.value_or("none"));
  return {fmt::format("{}, restart {}", series, restarts.value_or(0)),
          series,
          {restarts.value_or(0)},
          number_in("GROUP_RANK").value_or(0)};
}

LaunchId pmix_id() {
  const auto name_space = variable("PMIX_NAMESPACE");
  if (!name_space) return {};
  const std::string name = "the PMIx job " + in_quotes(*name_space);
  return {name, name};
}

LaunchId slurm_id() {
  const auto job = number_in("SLURM_JOB_ID");
  if (!job) return {};
  const int restarts = number_in("SLURM_RESTART_COUNT").value_or(0);
  const int step = number_in("SLURM_STEP_ID").value_or(0);
  return {fmt::format("Slurm's step {}.{}, restart {}", *job, step, restarts),
          "Slurm",
          {*job, restarts, step}};
}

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

RendezvousFactory pmix_factory() {
  if (!variable("PMIX_NAMESPACE")) return {};
  return pmix_rendezvous;
}

RendezvousFactory pmi_factory() {
  if (!variable("PMI_FD") && !variable("PMI_PORT")) return {};
  return pmi_rendezvous;
}

RendezvousFactory slurm_factory() {
  if (variable("PMI_FD")) return pmi_rendezvous;
  if (variable("PMIX_NAMESPACE")) return pmix_rendezvous;
  // With neither, the ranks of a one-node step can still use a Unix socket named after the step.
  if (variable("SLURM_STEP_NUM_NODES") != "1") return {};
  const std::string step = fmt::format("{} {}", geteuid(), slurm_id().name);
  return [step](const BootstrapArgs& bootstrap) {
    return local_rendezvous(bootstrap, std::hash<std::string>()(step));
  };
}

// Each of these says whether a row's variables come from a launcher of its own.

bool always() { return true; }

// srun sets PMI's and PMIx's variables too. They must not hide a launcher that runs inside a step.
bool is_pmi_launcher() {
  return !variable("SLURM_STEP_NUM_TASKS") || variable("PMI_RANK") != variable("SLURM_PROCID") ||
         variable("PMI_SIZE") != variable("SLURM_STEP_NUM_TASKS");
}

// Open MPI 4's MPI_Init also sets them, in a process that no launcher started.
bool is_pmix_launcher() {
  const auto name_space = variable("PMIX_NAMESPACE");
  return name_space && variable("OMPI_MCA_ess") != "singleton" &&
         !(name_space->starts_with("slurm.pmix.") && variable("SLURM_STEP_NUM_TASKS"));
}

bool is_pmi_port_launcher() { return variable("PMI_PORT").has_value(); }

// A batch script has SLURM_PROCID=0 too, and is a lone process.
bool is_slurm_step() {
  return variable("SLURM_STEP_NUM_TASKS") || number_in("SLURM_PROCID") > 0 ||
         (number_in("SLURM_STEP_ID") && number_in("SLURM_NTASKS") > 1);
}

struct Launcher {
  const char* rank_variable;
  const char* size_variable;  // Null if the launcher has none.
  RendezvousFactory (*find_factory)() = no_factory;
  LaunchId (*find_id)() = no_id;
  bool (*applies)() = always;
  int (*ask_size)() = nullptr;  // Asks the launcher's server, in place of `size_variable`.
  const char* hint = "";        // Ends the error message for a launcher that offers no rendezvous.

  // Whether it gives both the rank and the size.
  bool is_complete() const {
    return applies() && variable(rank_variable) &&
           (ask_size != nullptr || (size_variable != nullptr && variable(size_variable)));
  }
};

// Launchers nest, as with torchrun under srun. The innermost come first.
constexpr std::array<Launcher, 12> kLaunchers{{
    {"TUTTI_RANK", "TUTTI_SIZE"},
    {"RANK", "WORLD_SIZE", torchrun_factory, torchrun_id, always, nullptr,
     " (not at MASTER_PORT), or start them with torchrun"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", pmix_factory, pmix_id},
    {"PMI_RANK", "PMI_SIZE", pmi_factory, no_id, is_pmi_launcher},
    {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", pmi_factory},
    {"PMI_ID", nullptr, pmi_factory, no_id, is_pmi_port_launcher, pmi_job_size},
    {"JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", pmix_factory, pmix_id},
    {"PMIX_RANK", nullptr, pmix_factory, pmix_id, is_pmix_launcher, pmix_job_size},
    {"FLUX_TASK_RANK", "FLUX_JOB_SIZE"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", slurm_factory, slurm_id, is_slurm_step, nullptr,
     ", or give srun --mpi=pmix or --mpi=pmi2"},
    {"PALS_RANKID", nullptr},
    {"ALPS_APP_PE", nullptr},
}};

using LauncherRow = decltype(kLaunchers)::const_iterator;

[[noreturn]] void refuse_launcher(const std::string& problem) {
  throw_invalid(
      "{}: set TUTTI_RANK, TUTTI_SIZE and TUTTI_RENDEZVOUS in each process, or TUTTI_RANK=0 and "
      "TUTTI_SIZE=1 to run alone",
      problem);
}

// A process is not alone if a launcher inside `outer` has given it half of a place in a job.
void refuse_incomplete_launchers(LauncherRow outer) {
  const bool has_outer = outer != kLaunchers.end();
  for (LauncherRow row = kLaunchers.begin(); row != outer; ++row) {
    if (!row->applies()) continue;
    const auto rank = number_in(row->rank_variable);
    if (rank && (*rank > 0 || !has_outer)) {
      refuse_launcher(
          fmt::format("{} is {}, but {}", row->rank_variable, *rank,
                      row->size_variable != nullptr
                          ? fmt::format("{} is not set", row->size_variable)
                          : "the launcher offers neither PMIx nor PMI, nor the size of the job"));
    }
    if (const auto size = number_in(row->size_variable); size > 1 && !has_outer) {
      refuse_launcher(fmt::format("{} is {}, but {} gives no rank", row->size_variable, *size,
                                  row->rank_variable));
    }
  }
}

int size_from(const Launcher& launcher) {
  if (launcher.ask_size == nullptr)
    return parse_integer(launcher.size_variable, *variable(launcher.size_variable), 1, kMaxRanks);
  try {
    return parse_integer("the size of the job", std::to_string(launcher.ask_size()), 1, kMaxRanks);
  } catch (const Error& error) {
    fail(error.code(), "{}\n  Only the launcher knows the size of the job, so also set {}",
         message_of(error),
         fmt::format("TUTTI_RANK=${} and TUTTI_SIZE in each process", launcher.rank_variable));
  }
}

// Whether an outer launcher started this very job, and a wrapper only copied its numbers.
bool has_same_place(const Launcher& outer, const LaunchInfo& info, bool may_ask) {
  if (!outer.is_complete() || number_in(outer.rank_variable) != info.rank) return false;
  if (outer.ask_size == nullptr) return number_in(outer.size_variable) == info.size;
  return may_ask && outer.ask_size() == info.size;
}

RendezvousFactory find_rendezvous(LauncherRow inner, const LaunchInfo& info) {
  RendezvousFactory open;
  if (const auto url = variable("TUTTI_RENDEZVOUS"))
    open = [url](const BootstrapArgs& bootstrap) { return open_rendezvous(bootstrap, *url); };
  else if (info.size == 1)
    open = [](const BootstrapArgs&) { return single_rank_rendezvous(); };

  LaunchId id;
  const char* hint = "";
  for (LauncherRow row = inner; row != kLaunchers.end(); ++row) {
    if (row != inner && !has_same_place(*row, info, !open)) continue;
    if (!open) open = row->find_factory();
    // Ranks that the user numbered with TUTTI_RANK may come from any launch.
    if (id.name.empty() && inner != kLaunchers.begin()) id = row->find_id();
    if (*row->hint != '\0') hint = row->hint;
  }
  if (!open) {
    throw_invalid(
        "{} is {}, but the ranks have nowhere to meet: set TUTTI_RENDEZVOUS to "
        "file:///directory or tcp://host:port{}",
        inner->size_variable, info.size, hint);
  }
  return [open, id](BootstrapArgs bootstrap) {
    bootstrap.launch = id;
    return open(bootstrap);
  };
}

// For a job of one rank. That may be meant, as in a sweep, or come from variables left in a shell.
std::string warn_of_outer_ranks(LauncherRow inner) {
  if (inner == kLaunchers.begin()) return {};
  for (LauncherRow row = inner + 1; row != kLaunchers.end(); ++row) {
    if (const auto rank = number_in(row->rank_variable); rank > 0) {
      return fmt::format(
          "this process runs alone, as the launcher that set {} says, although {} is {}; set "
          "TUTTI_RANK=0 and TUTTI_SIZE=1 if that is meant",
          inner->rank_variable, row->rank_variable, *rank);
    }
  }
  return {};
}

LaunchInfo without_launcher() {
  if (const auto rank = number_in("PMIX_RANK"); rank && !variable("PMIX_NAMESPACE"))
    refuse_launcher(fmt::format("PMIX_RANK is {}, but PMIX_NAMESPACE is not set", *rank));
  LaunchInfo info{.open_bootstrap = [](const BootstrapArgs&) { return single_rank_rendezvous(); }};
  if (variable("TUTTI_RENDEZVOUS")) {
    info.warning =
        "this process runs alone, although TUTTI_RENDEZVOUS is set; set TUTTI_RANK and TUTTI_SIZE, "
        "to 0 and 1 if that is meant";
  }
  return info;
}

}  // namespace

LaunchInfo launch_info_from_environment() {
  if (variable("TUTTI_RANK").has_value() != variable("TUTTI_SIZE").has_value()) {
    throw_invalid("only one of TUTTI_RANK and TUTTI_SIZE is set; set both");
  }
  const LauncherRow inner =
      std::find_if(kLaunchers.begin(), kLaunchers.end(), std::mem_fn(&Launcher::is_complete));
  if (inner == kLaunchers.end()) {
    refuse_incomplete_launchers(inner);
    return without_launcher();
  }
  LaunchInfo info{.size = size_from(*inner)};
  info.rank =
      parse_integer(inner->rank_variable, *variable(inner->rank_variable), 0, info.size - 1);
  if (info.size == 1) {
    refuse_incomplete_launchers(inner);
    info.warning = warn_of_outer_ranks(inner);
  }
  if (inner->ask_size == pmix_job_size && (info.size == 1 || variable("TUTTI_RENDEZVOUS")))
    release_pmix();
  info.open_bootstrap = find_rendezvous(inner, info);
  return info;
}

}  // namespace tutti
