// tutti-bench. The exit status is 1 for a wrong value or a failure, and 2 for a bad flag.

#include <algorithm>
#include <cstdlib>
#include <future>

#include <fmt/core.h>

#include "benchmarks/case.h"
#include "benchmarks/memory_store.h"
#include "benchmarks/modes.h"
#include "benchmarks/rank.h"

namespace tutti::bench {
namespace {

bool run_reporting(const Flags& flags, const std::function<Communicator(const Config&)>& connect) {
  try {
    Communicator comm = connect({.max_blocks = flags.max_blocks});
    if (flags.tune.empty() ? run_rank(flags, comm) : tune(flags, comm)) return true;
    if (comm.rank() == 0) fmt::print(stderr, "tutti-bench: some results were wrong\n");
    comm.barrier();  // mpirun ends all ranks at the first exit.
  } catch (const std::exception& error) {
    fmt::print(stderr, "tutti-bench: {}\n", error.what());
  }
  return false;
}

bool run_threads(const Flags& flags) {
  // Ranks that share a GPU and a process need a hardware queue each, and no kernel loaded late.
  // NOLINTBEGIN(concurrency-mt-unsafe)
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  if (!flags.peers.empty() || !flags.tune.empty()) setenv("CUDA_MODULE_LOADING", "EAGER", 0);
  // NOLINTEND(concurrency-mt-unsafe)
  MemoryStore store;
  std::vector<std::future<bool>> ranks(flags.threads);
  for (int rank = 0; rank < flags.threads; ++rank) {
    ranks[rank] = std::async(std::launch::async, [&, rank] {
      return run_reporting(flags, [&](const Config& config) {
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
  if (flags->describe || flags->simulate || flags->start_up || flags->failures) {
    try {
      flags->describe   ? describe()
      : flags->simulate ? simulate(*flags)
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
  if (uses_mpi)
    connect = connect_over_mpi;  // Under Hydra, MPI has taken the launcher's one socket.
#endif
  // Not by returning: MPI_Finalize would wait for ranks that wait for this one.
  if (!run_reporting(*flags, connect)) std::exit(1);  // NOLINT(concurrency-mt-unsafe)
  return 0;
}
