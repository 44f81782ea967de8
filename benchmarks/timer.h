#pragma once

#include <span>

#include "benchmarks/pattern.h"
#include "benchmarks/workspace.h"

namespace tutti::bench {

// Microseconds per call, on the slowest rank.
struct Timing {
  double microseconds = 0;  // Median of the batches, or of the calls with --one-by-one.
  double least = 0;
  double most = 0;                // With --one-by-one, the 99th percentile.
  std::optional<size_t> wrong{};  // Wrong elements on all ranks. Unset if unchecked.
  std::string variant{};
};

// A library, and the buffers on which it is timed.
struct Contender {
  Backend* backend;
  Case row;
  bool check;
};

// Checks and times calls. `measure` is collective, and returns the same timing on every rank.
class Timer {
 public:
  Timer(const Flags& flags, Communicator& comm, Machine& machine)
      : flags_(flags), comm_(comm), machine_(machine) {}

  // For each contender, its fastest variant's timing, or that of a variant with wrong results if
  // there is one; nullopt if it lacks the call. They take turns batch by batch, so that a change in
  // the machine's speed meets them all.
  std::vector<std::optional<Timing>> measure(std::span<const Contender> contenders);
  // To save time, a call that takes over 10 ms and is 20% slower than `best` is timed only once.
  Timing measure(const Variant& variant, const Case& row, bool check,
                 const std::optional<Timing>& best = {});
  bool all_correct() const { return all_correct_; }

 private:
  // One variant's measurement in progress.
  struct Trial {
    Variant variant;
    Case row;
    std::optional<size_t> wrong{};
    int calls = 0;  // In each further batch. 0: it needs none.
    std::vector<double> times{};

    Timing timing(bool one_by_one) const;
  };

  // Checks the variant, warms it up, and finds the length of its batches.
  Trial begin(const Variant& variant, const Case& row, bool check, std::optional<double> best);
  void add_batch(Trial& trial);
  void fill(const Case& row, const Pattern& pattern);
  size_t count_wrong(const Case& row, const Pattern& pattern);
  // The time of each of `runs` runs of `calls` calls, which the ranks start together.
  std::vector<double> time_runs(const Variant& variant, const Case& row, int runs, int calls);
  double time_batch(const Variant& variant, const Case& row, int calls);

  const Flags& flags_;
  Communicator& comm_;
  Machine& machine_;
  std::vector<std::vector<std::byte>> saved_inputs_;  // What --rewrite restores before each call.
  unsigned calls_ = 0;
  bool all_correct_ = true;
};

}  // namespace tutti::bench
