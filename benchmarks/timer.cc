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

std::optional<Timing> Timer::measure(Backend& backend, const Case& row, bool check) {
  std::optional<Timing> best;
  for (const Variant& variant : backend.variants(row)) {
    const Timing timing = measure(variant, row, check, best);
    if (!best || timing.wrong > 0U ||
        (timing.microseconds < best->microseconds && best->wrong <= 0U))
      best = timing;
  }
  return best;
}

Timing Timer::measure(const Variant& variant, const Case& row, bool check,
                      const std::optional<Timing>& best) {
  const Pattern pattern(row, ++calls_);
  // NCCL connects at a first call, which may not be in a capture.
  if (flags_.graph) {
    variant.run();
    machine_.synchronize();
    comm_.barrier();
  }
  fill(row, pattern);
  time_batch(variant, row, 1);
  const auto wrong = check ? std::optional(count_wrong(row, pattern)) : std::nullopt;
  all_correct_ &= wrong.value_or(0) == 0;

  std::vector<double> times = sample(variant, row, best);
  std::sort(times.begin(), times.end());
  return {times[times.size() / 2], times[0],
          flags_.one_by_one ? times[(times.size() * 99 + 99) / 100 - 1] : times.back(), wrong,
          variant.name};
}

std::vector<double> Timer::sample(const Variant& variant, const Case& row,
                                  const std::optional<Timing>& best) {
  // A call that outlasts a whole batch gets no warm-up beyond the checked call before this one.
  const double once = time_batch(variant, row, 1);
  const bool is_long = once > kBatchMicroseconds;
  if (is_long && best && once > 1.2 * best->microseconds) return {once};
  if (flags_.warmups > 0 && !is_long) time_batch(variant, row, flags_.warmups);
  if (flags_.one_by_one)
    return time_runs(variant, row, flags_.iterations > 0 ? flags_.iterations : kSingleCalls, 1);

  const auto per_batch = [&](double each) {
    return static_cast<int>(std::clamp(kBatchMicroseconds / each, 1.0, 20'000.0));
  };
  // A trial batch, a tenth as long, gives a better time per call than the single call did.
  const int calls = flags_.iterations > 0 ? flags_.iterations
                    : is_long             ? 1
                              : per_batch(time_batch(variant, row, per_batch(once * 10)));
  std::vector<double> batches(is_long && calls == 1 ? 1 : 0, once);
  while (std::ssize(batches) < flags_.batches) batches.push_back(time_batch(variant, row, calls));
  return batches;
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
