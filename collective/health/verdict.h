#pragma once

// From what each rank reports to who is at fault. Pure functions.

#include <optional>
#include <string>
#include <vector>

#include "collective/health/health.h"
#include "collective/health/notice.h"

namespace tutti {

// "ranks 0-2", or "rank 3 (node-b, pid 8812)".
std::string name_ranks(const std::vector<Witness>& witnesses, const std::vector<int>& ranks);

// The first call up to `sequence` on which the ranks differ. The minority is at fault.
std::optional<Error> find_disagreement(const std::vector<Witness>& ranks, uint64_t sequence);

// Why this `rank`'s `stall` has lasted so long, as a `timeout`.
Error explain_delay(const std::vector<Witness>& ranks, int rank, const Stall& stall);

// Whether `rank` waits only for ranks that are closing too, and that wait in turn.
std::optional<Error> find_deadlock(const std::vector<Witness>& ranks, int rank, Deadline now);

Error called_shrink(int rank);

// For when the other ranks' answers say nothing.
Error unexplained_timeout(uint64_t sequence, int peer);
Error unexplained_mismatch(uint64_t sequence, int peer);
// Two ranks of an alltoallv differ on these bytes.
Error unpaired_counts(const Call& call, int source, size_t sent, int target, size_t expected);

}  // namespace tutti
