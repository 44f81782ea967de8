#pragma once

// From what each rank reports to who is at fault. Pure functions, in the job's numbers.

#include "collective/health/job_view.h"

namespace tutti {

// How errors speak of ranks.
struct RankNames {
  const JobView& job;
  const Membership& members;

  // "ranks 0-2" or "rank 3 (node-b, pid 8812)", by the group's numbers. An outsider is "rank 9 of
  // the job".
  std::string of(const RankSet& ranks) const;
  // The same with no label.
  std::string brief(const RankSet& ranks) const;
};

// What is known of one rank after a status round.
struct RankStatus {
  Report report;
  std::shared_ptr<const History> history;  // Null unless it has the group open.
};

// Ranks that closed a group in the same way.
struct CloseRecord {
  RankSet ranks;
  CloseInfo close_info;
};

struct JobStatus {
  RankNames names;
  const std::map<int, RankStatus>& answers;  // A rank that did not answer has no entry.
  const std::vector<CloseRecord>& close_records;
  RankSet departed;     // The members that have closed the group, and all that are lost.
  RankSet outer_ranks;  // The members, and the other ranks of the group that it was split from.
};

// The first call up to `sequence` on which the ranks differ. The minority is at fault.
std::optional<Failure> find_disagreement(const JobStatus& status, uint64_t sequence);
// Why this rank's `stall` has lasted so long, as a `timeout`.
Failure explain_delay(const JobStatus& status, const Stall& stall);
// Whether this rank waits only for ranks that are closing too, and that wait in turn.
std::optional<Failure> find_deadlock(const JobStatus& status);
// Whether some member has yet to make call `sequence`.
bool is_any_late(const JobStatus& status, uint64_t sequence);

// `call` is the one that this rank was in, unless that was a send or a receive.
Failure lost_ranks(const RankNames& names, const RankSet& lost, const std::optional<Call>& call);
Failure broken_connection(const RankNames& names, int peer, const std::string& cause);
// `peer` may be negative, for all the others.
Failure closed_without_message(const RankNames& names, int peer);

// These take the group's numbers.
Error called_shrink(int rank);
// For when the other ranks' answers say nothing.
Error unexplained_timeout(uint64_t sequence, int peer);
Error unexplained_mismatch(uint64_t sequence, int peer);
// Two ranks of an alltoallv differ on these bytes.
Error unpaired_counts(const Call& call, int source, size_t sent, int target, size_t expected);

}  // namespace tutti
