// tutti-bench. The exit status is 1 for a wrong value or a failure, and 2 for a bad flag.

#include <algorithm>
#include <cstdlib>
#include <future>

#include <fmt/format.h>

#include "benchmarks/case.h"
#include "benchmarks/memory_store.h"
#include "benchmarks/modes.h"
#include "benchmarks/rank.h"
#include "transport/rendezvous/launcher.h"

namespace tutti::bench {
namespace {

bool connect_and_run(const Flags& flags,
                     const std::function<Communicator(const Config&)>& connect) {
  try {
    Communicator comm = connect({.max_blocks = flags.max_blocks});
    if (flags.tune.empty() ? run_rank(flags, comm) : tune(flags, comm)) return true;
    if (comm.rank() == 0) fmt::print(stderr, "tutti-bench: some results were wrong\n");
    comm.barrier();  // Lets rank 0 print: mpirun kills all ranks once one exits with an error.
  } catch (const std::exception& error) {
    fmt::print(stderr, "tutti-bench: {}\n", error.what());
  }
  return false;
}

void warn_if_launched() try {
  const LaunchInfo launch = launch_info_from_environment();
  if (launch.size == 1 || launch.rank != 0) return;
  fmt::print(stderr,
             "tutti-bench: with --ranks, each of the launcher's {} processes is a job of its own, "
             "and they slow each other; leave out --ranks or the launcher\n",
             launch.size);
} catch (const Error&) {
  // Threads need no launcher, so its variables may be incomplete.
}

bool run_threads(const Flags& flags) {
  warn_if_launched();
  // Threads on one GPU run kernels that wait for each other. Each rank therefore needs its own
  // hardware queue, and no kernel may be loaded lazily: a load waits for the running kernels.
  // NOLINTBEGIN(concurrency-mt-unsafe)
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  if (!flags.peers.empty() || !flags.tune.empty()) setenv("CUDA_MODULE_LOADING", "EAGER", 0);
  // NOLINTEND(concurrency-mt-unsafe)
  MemoryStore store;
  std::vector<std::future<bool>> ranks(flags.threads);
  for (int rank = 0; rank < flags.threads; ++rank) {
    ranks[rank] = std::async(std::launch::async, [&, rank] {
      return connect_and_run(flags, [&](const Config& config) {
        return Communicator::connect(rank, flags.threads, store, config);
      });
    });
  }
  return std::count_if(ranks.begin(), ranks.end(), [](auto& rank) { return rank.get(); }) ==
         flags.threads;
}

}  // namespace
}  // namespace tutti::bench

int main(int argc, char** argv) {
  using namespace tutti::bench;
  int status = 0;
  const std::optional<Flags> flags = parse_flags(argc, argv, status);
  if (!flags) return status;
  if (flags->describe || flags->simulate || flags->start_up || flags->stages || flags->failures) {
    try {
      flags->describe   ? describe()
      : flags->simulate ? simulate(*flags)
      : flags->stages   ? report_stages(*flags)
      : flags->failures ? report_failures(*flags)
                        : report_start_up();
      return 0;
    } catch (const std::exception& error) {
      fmt::print(stderr, "tutti-bench: {}\n", error.what());
      return 1;
    }
  }
  // NOLINTBEGIN(concurrency-mt-unsafe)
  setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 0);
  if (!flags->tune.empty()) unsetenv("TUTTI_TUNING");
  // NOLINTEND(concurrency-mt-unsafe)
  if (flags->threads > 0) return run_threads(*flags) ? 0 : 1;
  auto* connect = tutti::Communicator::from_environment;
#ifdef BENCH_MPI
  const bool uses_mpi = std::count(flags->peers.begin(), flags->peers.end(), "mpi") > 0;
  const auto mpi = uses_mpi ? start_mpi() : nullptr;
  // Hydra gives each process one PMI socket, and MPI_Init has taken it.
  if (uses_mpi) connect = connect_over_mpi;
#endif
  // exit() skips MPI_Finalize, which would hang while other ranks wait for this failed one.
  if (!connect_and_run(*flags, connect)) std::exit(1);  // NOLINT(concurrency-mt-unsafe)
  return 0;
}
