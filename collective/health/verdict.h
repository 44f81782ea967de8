#pragma once

// From what each rank reports to who is at fault. Pure functions.

#include <optional>
#include <string>
#include <vector>

#include "collective/health/health.h"

namespace tutti {

// A rank's answer to "what are you in?".
struct Report {
  static constexpr uint64_t kCalls = 16;
  static constexpr int kNobody = -2;

  uint64_t latest = 0;
  int waits_for = kNobody;
  bool closed = false;
  std::vector<Call> calls;  // Up to the one in question.

  template <class Archive>
  void fields(Archive& archive) {
    archive(latest, waits_for, closed, calls);
  }
};

struct Witness {
  std::string label;             // "node-b, pid 8812"
  std::optional<Report> report;  // None from a rank that does not answer.
};

// The first call up to `sequence` on which the ranks differ. The minority is at fault.
std::optional<Error> find_disagreement(const std::vector<Witness>& ranks, uint64_t sequence);

// Why `stall` has lasted so long, as a `timeout`.
Error explain_delay(const std::vector<Witness>& ranks, const Stall& stall);

// For when the other ranks' answers say nothing.
Error unexplained_timeout(uint64_t sequence, int peer);
Error unexplained_mismatch(uint64_t sequence, int peer);

}  // namespace tutti
