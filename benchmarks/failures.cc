// --failures: how soon the slowest rank learns of a fault, how long a shrink takes, and how much
// CPU time a waiting rank uses.

#include <sys/mman.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "benchmarks/modes.h"
#include "core/clock.h"
#include "core/error.h"

namespace tutti::bench {
namespace {

// Lives in shared memory, since the ranks are forked processes. They read the same clock, so any
// rank can measure from `fault_at`.
struct Results {
  enum Row : uint8_t { mismatch, abort, kill, shrink, waiting, kRows };

  std::atomic<Deadline> fault_at;
  std::array<std::array<double, 1024>, kRows> values;  // By row, then rank.
};

// One rank of the job. The middle rank causes every fault, and is killed by the last one.
class FailureBench {
 public:
  FailureBench(const Flags& flags, int rank, const std::string& url, Results& results)
      : results_(results),
        rank_(rank),
        is_faulty_(rank == flags.threads / 2),
        comm_(Communicator::connect(rank, flags.threads, url, {.timeout = 60s})),
        memory_(comm_.allocate(1 << 20, flags.cuda ? Location::device(0) : Location::host())) {}

  void run() {
    wait_for_a_late_rank();
    time_fault(Results::mismatch, ErrorCode::mismatch, [&] { allreduce(999); });
    time_fault(Results::abort, ErrorCode::aborted, [&] { comm_.abort(); });
    time_fault(Results::kill, ErrorCode::peer_lost, [] { (void)raise(SIGKILL); });
  }

 private:
  void allreduce(size_t count = 1000) {
    comm_.allreduce({static_cast<float*>(memory_.data()), count});
  }
  static double milliseconds_since(Deadline start) { return (Clock::now() - start) / 1.0ms; }

  void wait_for_a_late_rank() {
    allreduce();
    const Deadline start = Clock::now();
    const std::clock_t cpu_start = std::clock();
    if (is_faulty_) std::this_thread::sleep_for(2s);
    allreduce();
    results_.values[Results::waiting][rank_] = 1e5 * static_cast<double>(std::clock() - cpu_start) /
                                               CLOCKS_PER_SEC / milliseconds_since(start);
  }

  void time_fault(Results::Row row, ErrorCode expected, const std::function<void()>& fault) {
    try {
      for (int call = 0; call < 3; ++call) allreduce();
      if (is_faulty_) {
        results_.fault_at = Clock::now();
        fault();
      }
      while (true) allreduce();
    } catch (const Error& error) {
      if (error.code() != expected || error.ranks() != std::vector{comm_.size() / 2}) throw;
    }
    results_.values[row][rank_] = milliseconds_since(results_.fault_at);
    const Deadline start = Clock::now();
    Communicator next = comm_.shrink();
    results_.values[Results::shrink][rank_] = milliseconds_since(start);
    comm_ = std::move(next);
    allreduce();
    comm_.barrier();
  }

  Results& results_;
  int rank_;
  bool is_faulty_;
  Communicator comm_;
  RegisteredMemory memory_;
};

void run_job(const Flags& flags, Results& results) {
  std::string directory = std::filesystem::temp_directory_path() / "tutti-bench-XXXXXX";
  if (mkdtemp(directory.data()) == nullptr) fail_errno("make a temporary directory");
  for (int rank = 0; rank < flags.threads; ++rank) {
    if (checked(fork(), "start a rank") != 0) continue;
    try {
      FailureBench(flags, rank, "file://" + directory, results).run();
      _exit(0);
    } catch (const Error& error) {
      fmt::print(stderr, "tutti-bench: rank {}: {}\n", rank, error.what());
      _exit(1);
    }
  }
  int finished = 0;
  for (int status = 0; wait(&status) > 0;) finished += status == 0 ? 1 : 0;
  std::filesystem::remove_all(directory);
  if (finished != flags.threads - 1) throw std::runtime_error("a rank failed");
}

}  // namespace

void report_failures(const Flags& flags) {
  void* shared =
      mmap(nullptr, sizeof(Results), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) fail_errno("map memory");
  Results& results = *new (shared) Results{};
  std::array<double, Results::kRows> worst{};
  for (int batch = 0; batch < flags.batches; ++batch) {
    run_job(flags, results);
    for (size_t row = 0; row < worst.size(); ++row)
      worst[row] = std::max(
          worst[row], *std::max_element(results.values[row].begin(), results.values[row].end()));
  }
  fmt::print("{} processes, {} memory; the worst rank in {} jobs\n", flags.threads,
             flags.cuda ? "cuda" : "host", flags.batches);
  constexpr std::array kRows{"a wrong count is named", "an abort is heard",
                             "a killed rank is named", "shrink after the kill",
                             "a rank that waits 2 s"};
  for (size_t row = 0; row < worst.size(); ++row)
    fmt::print("{:24}{:8.1f} {}\n", kRows[row], worst[row],
               row == Results::waiting ? "% of a core" : "ms");
}

}  // namespace tutti::bench
