// --stages: a host allreduce over several hosts, beside each of its stages alone.

#include <sys/utsname.h>

#include <algorithm>
#include <chrono>
#include <functional>

#include "benchmarks/modes.h"
#include "core/error.h"

namespace tutti::bench {
namespace {

constexpr int kStageRepeats = 9;

// The lowest rank with this rank's host name.
int find_host(Communicator& comm) {
  utsname system{};
  uname(&system);
  const std::array own{static_cast<int64_t>(std::hash<std::string>()(system.nodename))};
  std::vector<int64_t> all(comm.size());
  comm.allgather(own, all);
  return static_cast<int>(std::find(all.begin(), all.end(), own[0]) - all.begin());
}

// The slowest rank's time in milliseconds.
double time_once(Communicator& comm, const std::function<void()>& work) {
  comm.barrier();
  const auto start = std::chrono::steady_clock::now();
  work();
  std::array time{
      std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count()};
  comm.allreduce(time, {.op = Op::max});
  return time[0];
}

}  // namespace

void report_stages(const Flags& flags) {
  Communicator comm = Communicator::from_environment();
  Communicator local = comm.split(find_host(comm));
  Communicator team = comm.split(local.rank());
  std::array extremes{local.size(), -local.size()};
  comm.allreduce(extremes, {.op = Op::max});
  if (extremes[0] != -extremes[1] || local.size() == 1 || team.size() == 1)
    throw_invalid(
        "--stages needs several hosts with different names, and as many ranks on each, at least 2");
  if (comm.rank() == 0) {
    fmt::print("# f32 sum allreduce on {} hosts of {} ranks, in ms, the median of {}\n",
               team.size(), local.size(), kStageRepeats);
    fmt::print("# {:>11} {:>12} {:>14} {:>12} {:>18}\n", "bytes", "within hosts", "between hosts",
               "whole", "whole / slowest");
  }
  for (const size_t bytes : flags.sizes) {
    const size_t shard = std::max<size_t>(bytes / sizeof(float) / local.size(), 1);
    std::vector<float> in(shard * local.size());
    std::vector<float> out(in.size());
    for (size_t i = 0; i < in.size(); ++i) in[i] = static_cast<float>(i % 251 + comm.rank());
    const Buffer own(out.data() + local.rank() * shard, shard);
    const std::array<std::function<void()>, 3> works{[&] {
                                                       local.reduce_scatter(in, own);
                                                       local.allgather(own, out);
                                                     },
                                                     [&] { team.allreduce(own); },
                                                     [&] { comm.allreduce(in, out); }};
    std::array<std::array<double, kStageRepeats>, 3> times{};
    for (int repeat = 0; repeat < kStageRepeats; ++repeat) {
      for (size_t work = 0; work < works.size(); ++work)
        times[work][repeat] = time_once(comm, works[work]);
    }
    const size_t ranks = comm.size();
    for (size_t i = 0; i < out.size(); ++i) {
      const size_t sum = i % 251 * ranks + ranks * (ranks - 1) / 2;
      if (out[i] != static_cast<float>(sum)) throw std::runtime_error("the sum is wrong");
    }
    for (auto& samples : times) std::sort(samples.begin(), samples.end());
    const auto median = [&](size_t work) { return times[work][kStageRepeats / 2]; };
    if (comm.rank() != 0) continue;
    fmt::print("  {:>11} {:>12.2f} {:>14.2f} {:>12.2f} {:>18.2f}\n", in.size() * sizeof(float),
               median(0), median(1), median(2), median(2) / std::max(median(0), median(1)));
  }
}

}  // namespace tutti::bench
