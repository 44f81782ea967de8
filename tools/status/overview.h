#pragma once

// Pure functions from the ranks' answers to what tutti-status shows: ranks grouped by their state,
// the ranks at the ends of the chains of waits, and rates.

#include "tools/status/answers.h"

namespace tutti::status {

struct CommunicatorRow {
  uint64_t group;
  RankSet members;
  uint64_t calls = 0;  // The most that a member has made.
  std::string error{};
};

enum class State : uint8_t {
  waiting,
  running,
  not_waiting,
  stopped,
  no_answer,
  unreachable,
  ended
};

// Ranks in the same state. A rank with several waits is in several rows.
struct RankRow {
  State state;
  RankSet ranks;
  int communicator = 0;  // From 1. It is 0 for none, and for one of another job.
  std::string call{};    // The one that they wait in, or else their last.
  milliseconds time{};   // The longest that one of them has waited, or the least since that call.
  RankSet waits_for{};   // Empty if that is not known.
  bool any_would_do = false;  // A receive from any source. `waits_for` has those that could send.
  bool is_in_other_job = false;
};

struct Overview {
  std::vector<CommunicatorRow> communicators;
  std::vector<RankRow> rows;
  bool has_long_wait = false;
  RankSet culprits;       // Long waits lead to them, and they wait for no known rank.
  RankSet cycle;          // They have long waited for each other, in different calls.
  RankSet stuck_in_call;  // They have long waited for each other, within one collective.
  // Awaited in a device call that their host has made, as when a graph is not replayed.
  RankSet behind_on_stream;
};

Overview make_overview(const Answers& answers);

struct Rates {
  // For the busiest member.
  struct OfGroup {
    double calls_per_second = 0;
    double bytes_per_second = 0;
  };
  // The rank that waits least, if the others of one of its groups wait there much more. The shares
  // are of the time.
  struct Straggler {
    int rank;
    double own_share;
    double others_share;  // The median.
  };

  std::map<uint64_t, OfGroup> groups;
  std::optional<Straggler> straggler;
};

Rates find_rates(const Answers& before, const Answers& after);

}  // namespace tutti::status
