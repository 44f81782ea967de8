#pragma once

#include "benchmarks/pattern.h"
#include "benchmarks/workspace.h"

namespace tutti::bench {

// Microseconds a call, on the slowest rank.
struct Timing {
  double microseconds = 0;  // The median, of the batches or of single calls.
  double least = 0;
  double most = 0;                // Of single calls, the 99th percentile.
  std::optional<size_t> wrong{};  // Elements, over all ranks. None if unchecked.
  std::string variant{};
};

// Checks and times calls. All ranks use it together, and get the same timings.
class Meter {
 public:
  Meter(const Flags& flags, Communicator& comm, Machine& machine)
      : flags_(flags), comm_(comm), machine_(machine) {}

  // The fastest variant's, unless one is wrong. None if there is no variant.
  std::optional<Timing> measure(Contender& contender, const Case& row, bool check);
  // A long call that is well behind `rival` is timed only once.
  Timing measure(const Variant& variant, const Case& row, bool check,
                 const std::optional<Timing>& rival = {});
  bool all_right() const { return all_right_; }

 private:
  void fill(const Case& row, const Pattern& pattern);
  size_t count_wrong(const Case& row, const Pattern& pattern);
  std::vector<double> sample(const Variant& variant, const Case& row,
                             const std::optional<Timing>& rival);
  // The time of each of `runs` runs of `calls` calls, which the ranks start together.
  std::vector<double> time_runs(const Variant& variant, const Case& row, int runs, int calls);
  double time_batch(const Variant& variant, const Case& row, int calls);

  const Flags& flags_;
  Communicator& comm_;
  Machine& machine_;
  std::vector<std::vector<std::byte>> pristine_;
  unsigned calls_ = 0;
  bool all_right_ = true;
};

}  // namespace tutti::bench
