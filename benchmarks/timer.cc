#include "benchmarks/timer.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <numeric>

namespace tutti::bench {
namespace {
constexpr double kBatchMicroseconds = 10'000;
constexpr int kSingleCalls = 1000;
constexpr int kMaxCallsInGraph = 200;
}  // namespace

Timing Timer::Trial::timing(bool one_by_one) const {
  std::vector<double> sorted = times;
  std::sort(sorted.begin(), sorted.end());
  return {sorted[sorted.size() / 2], sorted[0],
          one_by_one ? sorted[(sorted.size() * 99 + 99) / 100 - 1] : sorted.back(), wrong,
          variant.name};
}

std::vector<std::optional<Timing>> Timer::measure(std::span<const Contender> contenders) {
  std::vector<std::vector<Trial>> trials;
  for (const auto& [backend, row, check] : contenders) {
    std::vector<Trial>& own = trials.emplace_back();
    std::optional<double> best;
    for (const Variant& variant : backend->variants(row)) {
      const std::vector<double>& times = own.emplace_back(begin(variant, row, check, best)).times;
      best = std::min(times[0], best.value_or(times[0]));
    }
  }
  for (int batch = 1; batch < flags_.batches; ++batch) {
    for (std::vector<Trial>& own : trials) {
      for (Trial& trial : own) add_batch(trial);
    }
  }

  std::vector<std::optional<Timing>> timings;
  for (const std::vector<Trial>& own : trials) {
    std::optional<Timing>& best = timings.emplace_back();
    for (const Trial& trial : own) {
      const Timing timing = trial.timing(flags_.one_by_one);
      if (!best || timing.wrong > 0U ||
          (timing.microseconds < best->microseconds && best->wrong <= 0U))
        best = timing;
    }
  }
  return timings;
}

Timing Timer::measure(const Variant& variant, const Case& row, bool check,
                      const std::optional<Timing>& best) {
  Trial trial = begin(variant, row, check, best ? std::optional(best->microseconds) : std::nullopt);
  for (int batch = 1; batch < flags_.batches; ++batch) add_batch(trial);
  return trial.timing(flags_.one_by_one);
}

Timer::Trial Timer::begin(const Variant& variant, const Case& row, bool check,
                          std::optional<double> best) {
  // NCCL connects at a first call, which may not be in a capture.
  if (flags_.graph) {
    variant.run();
    machine_.synchronize();
    comm_.barrier();
  }
  const Pattern pattern(row, ++calls_);
  fill(row, pattern);
  time_batch(variant, row, 1);
  Trial trial{variant, row, check ? std::optional(count_wrong(row, pattern)) : std::nullopt};
  all_correct_ &= trial.wrong.value_or(0) == 0;

  // A call that outlasts a whole batch gets no warm-up beyond the checked call before this one.
  const double once = time_batch(variant, row, 1);
  const bool is_long = once > kBatchMicroseconds;
  if (is_long && best && once > 1.2 * *best) {
    trial.times = {once};
    return trial;
  }
  if (flags_.warmups > 0 && !is_long) time_batch(variant, row, flags_.warmups);
  if (flags_.one_by_one) {
    trial.times =
        time_runs(variant, row, flags_.iterations > 0 ? flags_.iterations : kSingleCalls, 1);
    return trial;
  }

  const auto per_batch = [&](double each) {
    return static_cast<int>(std::clamp(kBatchMicroseconds / each, 1.0, 20'000.0));
  };
  // A trial batch, a tenth as long, gives a better time per call than the single call did.
  trial.calls = flags_.iterations > 0 ? flags_.iterations
                : is_long             ? 1
                                      : per_batch(time_batch(variant, row, per_batch(once * 10)));
  trial.times = {is_long && trial.calls == 1 ? once : time_batch(variant, row, trial.calls)};
  return trial;
}

// After another contender, a short call first brings its code and buffers back into the caches.
void Timer::add_batch(Trial& trial) {
  if (trial.calls == 0) return;
  if (flags_.warmups > 0 && trial.calls > 1) time_batch(trial.variant, trial.row, 1);
  trial.times.push_back(time_batch(trial.variant, trial.row, trial.calls));
}

void Timer::fill(const Case& row, const Pattern& pattern) {
  if (!row.in_place)
    machine_.write(row.outs[0], row.out().bytes(),
                   [&](std::byte* data) { std::memset(data, 0x55, row.out().bytes()); });
  for (size_t i = 0; i < row.ins.size(); ++i) {
    machine_.write(row.ins[i], row.in().bytes(),
                   [&](std::byte* data) { pattern.fill(static_cast<int>(i), data); });
  }
  saved_inputs_.resize(flags_.rewrite ? row.ins.size() : 0);
  for (size_t i = 0; i < saved_inputs_.size(); ++i)
    saved_inputs_[i].assign(row.ins[i], row.ins[i] + row.in().bytes());
}

size_t Timer::count_wrong(const Case& row, const Pattern& pattern) {
  std::array<size_t, 1> wrong{};
  for (size_t i = 0; i < row.outs.size() && row.has_output(); ++i)
    wrong[0] += pattern.count_wrong(machine_.read(row.outs[i], row.out().bytes()));
  comm_.allreduce(wrong);
  return wrong[0];
}

std::vector<double> Timer::time_runs(const Variant& variant, const Case& row, int runs, int calls) {
  const auto queue_calls = [&](int count) {
    for (int call = 0; call < count; ++call) {
      if (flags_.kernel_between) machine_.queue_small_kernel();
      if (flags_.beside_matmul) machine_.queue_matmul();
      variant.run();
    }
  };
  // The graph is replayed a whole number of times, and the time scaled to `calls`.
  const int in_graph = std::min(calls, kMaxCallsInGraph);
  const int made = flags_.graph ? calls / in_graph * in_graph : calls;
  const auto replay = flags_.graph ? machine_.capture([&] { queue_calls(in_graph); }) : nullptr;
  std::vector<double> times(runs);
  for (double& time : times) {
    for (size_t i = 0; i < saved_inputs_.size(); ++i)
      std::copy(saved_inputs_[i].begin(), saved_inputs_[i].end(), row.ins[i]);
    // The first barrier wakes any sleeping rank, so that all ranks leave the second together.
    comm_.barrier();
    comm_.barrier();
    const auto start = std::chrono::steady_clock::now();
    if (!replay) queue_calls(calls);
    for (int call = 0; replay && call < made; call += in_graph) replay();
    machine_.synchronize();
    time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
               .count() *
           calls / made;
  }
  comm_.allreduce(times, {.op = Op::max});
  return times;
}

double Timer::time_batch(const Variant& variant, const Case& row, int calls) {
  const auto times =
      flags_.rewrite ? time_runs(variant, row, calls, 1) : time_runs(variant, row, 1, calls);
  return std::accumulate(times.begin(), times.end(), 0.0) / calls;
}

}  // namespace tutti::bench
