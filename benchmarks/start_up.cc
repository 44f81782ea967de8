// --start-up: the time, memory and file descriptors that connecting takes.

#include <chrono>
#include <filesystem>
#include <fstream>

#include <fmt/format.h>

#include "benchmarks/modes.h"

namespace tutti::bench {
namespace {

// Proportional set size: a page that N processes share counts as 1/N of a page for each.
double proportional_mib() {
  std::ifstream file("/proc/self/smaps");
  double total = 0;
  for (std::string word; file >> word;) {
    if (double kib = 0; word == "Pss:" && file >> kib) total += kib / 1024;
  }
  return total;
}

double descriptors() {
  return static_cast<double>(
      std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}));
}

}  // namespace

void report_start_up() {
  std::vector<float> values(1 << 20, 1);
  const std::array before{proportional_mib(), descriptors()};
  const auto start = std::chrono::steady_clock::now();
  Communicator comm = Communicator::from_environment();
  std::array time{
      std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count()};
  comm.allreduce(values);
  comm.barrier();
  std::array taken{proportional_mib() - before[0], descriptors() - before[1]};
  if (values.back() != static_cast<float>(comm.size()))
    throw std::runtime_error("the sum is wrong");

  // Report the minimum: only the last rank to start spent no time waiting for others to launch.
  comm.allreduce(time, {.op = Op::min});
  comm.allreduce(taken, {.op = Op::max});
  if (comm.rank() == 0) {
    fmt::print(
        "{} ranks: connect took {:.1f} ms; with an allreduce of 4 MiB, a rank took at most "
        "{:.1f} MiB and {} descriptors\n",
        comm.size(), time[0], taken[0], taken[1]);
  }
}

}  // namespace tutti::bench
