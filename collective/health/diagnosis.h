#pragma once

// Root-cause analysis: pure functions from the ranks' reports to a Failure that names the ranks at
// fault. Rank numbers are the job's unless stated otherwise.

#include "collective/health/job_view.h"

namespace tutti {

// Formats ranks for error messages.
struct RankNames {
  const JobView& job;
  const Membership& members;

  // "ranks 0-2" or "rank 3 (node-b, pid 8812)", by the group's numbers. An outsider is "rank 9 of
  // the job".
  std::string of(const RankSet& ranks) const;
  // The same with no label.
  std::string brief(const RankSet& ranks) const;
};

// One rank's answer in a status round.
struct RankStatus {
  Report report;
  std::shared_ptr<const History> history;  // Null unless the rank has the group open.
};

// Ranks that closed a group after the same call.
struct CloseRecord {
  RankSet ranks;
  CloseInfo close_info;
};

// All that the root knows at the end of a status round.
struct JobStatus {
  RankNames names;
  const std::map<int, RankStatus>& answers;  // A rank that did not answer has no entry.
  const std::vector<CloseRecord>& close_records;
  RankSet departed;     // The members that have closed the group, and all lost ranks.
  RankSet outer_ranks;  // The members of the outermost group that this one was split from.
};

// Finds the first call on which the ranks differ, among the last History::kCalls up to `sequence`.
// The minority is at fault.
std::optional<Failure> find_disagreement(const JobStatus& status, uint64_t sequence);
// A `timeout` that blames the ranks at the ends of the chains of waits behind this rank's `stall`.
Failure explain_delay(const JobStatus& status, const Stall& stall);
// A failure if this rank is closing the group, and waits only for ranks that are stuck closing too.
std::optional<Failure> find_deadlock(const JobStatus& status);
// Whether some member has yet to make call `sequence`.
bool is_any_late(const JobStatus& status, uint64_t sequence);

// `call` is the collective that this rank was in; empty for a send or a receive.
Failure lost_ranks(const RankNames& names, const RankSet& lost, const std::optional<Call>& call,
                   std::string_view cause);
Failure broken_connection(const RankNames& names, int peer, const std::string& cause);
// A negative `peer` stands for all other ranks.
Failure closed_without_message(const RankNames& names, int peer);
Failure closed_without_replay(const RankNames& names, int peer, uint64_t sequence);

// The functions from here on take the group's rank numbers.
Error called_shrink(int rank);
// Fallbacks for when no status round explains the fault.
Error unexplained_timeout(uint64_t sequence, int peer);
Error unexplained_mismatch(uint64_t sequence, int peer);
// The two ranks of a pair in an alltoallv disagree on its size. `sent` and `expected` are in bytes.
Error unpaired_counts(const Call& call, int source, size_t sent, int target, size_t expected);

}  // namespace tutti
