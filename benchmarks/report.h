#pragma once

#include <fstream>

#include "benchmarks/timer.h"

namespace tutti::bench {

struct Row {
  Case what;
  std::optional<Timing> out_of_place{};
  std::optional<Timing> in_place{};
  std::vector<std::optional<Timing>> peers{};  // In place exactly when `ours()` is.

  const Timing& ours() const { return in_place ? *in_place : out_of_place.value(); }
};

// Rank 0's table, in the columns of nccl-tests, and its JSON file.
class Report {
 public:
  // Throws if the JSON file cannot be written, so that a bad path fails before the run.
  Report(const Flags& flags, int ranks, std::string machine, std::vector<std::string> versions);

  void begin(Kind kind);
  void add(Row row);
  void end();
  void write_json() const;

 private:
  bool is_baseline(const std::string& peer) const;
  std::optional<double> speedup(const Row& row) const;

  const Flags& flags_;
  int ranks_;
  std::string machine_;
  std::vector<std::string> versions_;
  std::vector<Row> rows_;
  size_t first_ = 0;  // Index in `rows_` of the current collective's first row.
};

}  // namespace tutti::bench
