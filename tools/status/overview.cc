#include "tools/status/overview.h"

namespace tutti::status {
namespace {

// A straggler waits less than the median rank by this share of the time. Less is scheduling noise.
constexpr double kMinStragglerLead = 0.2;

const survey::Counters* counters_of(const Answers::Rank& rank, uint64_t group) {
  const auto found = rank.groups.find(group);
  return found == rank.groups.end() ? nullptr : &found->second.counters;
}

// The outermost first, and then by their ranks, so that a communicator keeps its number.
std::vector<CommunicatorRow> list_communicators(const Answers& answers) {
  std::map<std::tuple<int, std::vector<int>, uint64_t>, CommunicatorRow> sorted;
  for (const auto& [id, group] : answers.groups) {
    CommunicatorRow row{id, group.members};
    for (const int rank : (group.members & answers.answered).list()) {
      const survey::Counters* counters = counters_of(answers.ranks.at(rank), id);
      if (counters == nullptr) continue;
      row.calls = std::max(row.calls, counters->calls);
      if (row.error.empty()) row.error = counters->error;
    }
    sorted.emplace(std::tuple(group.depth, group.members.list(), id), std::move(row));
  }
  std::vector<CommunicatorRow> rows;
  rows.reserve(sorted.size());
  for (auto& [key, row] : sorted) rows.push_back(std::move(row));
  return rows;
}

int number_of(const Overview& overview, uint64_t group) {
  const auto& rows = overview.communicators;
  const auto found = std::find_if(rows.begin(), rows.end(),
                                  [&](const CommunicatorRow& row) { return row.group == group; });
  return found == rows.end() ? 0 : static_cast<int>(found - rows.begin()) + 1;
}

// The members whose answers show that they have not made the call.
RankSet find_late(const Answers& answers, const survey::Wait& wait) {
  RankSet late;
  for (const int member : (answers.groups.at(wait.group).members & answers.answered).list()) {
    const Answers::Rank& rank = answers.ranks.at(member);
    const survey::Counters* counters = counters_of(rank, wait.group);
    if (counters != nullptr ? counters->latest < wait.sequence : !rank.last_call.omits_groups)
      late.insert(member);
  }
  return late;
}

RankSet find_living(const Answers& answers, const survey::Wait& wait) {
  return answers.groups.at(wait.group).members - answers.dead - answers.unreachable;
}

// For a receive from any source: the members that are free to send, or else all the others.
RankSet find_possible_senders(const Answers& answers, const survey::Wait& wait,
                              const RankSet& inside) {
  const RankSet members = find_living(answers, wait);
  RankSet free;
  for (const int member : members.list()) {
    if (!answers.answered.contains(member) || answers.ranks.at(member).waits.empty())
      free.insert(member);
  }
  if (!free.empty()) return free;
  return inside.size() == 1 ? members - inside : members;
}

// Whom the ranks that are `inside` one collective wait for. Each knows only its `peers`, which in a
// ring are mostly inside too. A silent member counts only if nobody else can be the cause.
RankSet find_awaited(const Answers& answers, const survey::Wait& wait, const RankSet& inside,
                     const RankSet& peers) {
  RankSet awaited = peers - inside;
  if (wait.needs_every_rank) awaited |= find_late(answers, wait);
  if (awaited.empty() && peers.empty() && !wait.is_in_other_job)
    awaited = find_living(answers, wait) - inside;
  return awaited.empty() ? peers : awaited;
}

void add_waiting_rows(const Answers& answers, Overview& overview) {
  // The ranks in one collective share a row. Those in a send or receive do if their peer is the
  // same.
  std::map<std::pair<survey::Wait, std::vector<int>>, RankRow> rows;
  for (const auto& [rank, answer] : answers.ranks) {
    for (const auto& [wait, peers, waited] : answer.waits) {
      RankRow& row = rows[{wait, wait.is_message() ? peers.list() : std::vector<int>()}];
      row.ranks.insert(rank);
      row.waits_for |= peers;
      row.time = std::max(row.time, waited);
    }
  }
  for (auto& [key, row] : rows) {
    const survey::Wait& wait = key.first;
    row.state = State::waiting;
    row.communicator = number_of(overview, wait.group);
    row.call = wait.call;
    row.is_in_other_job = wait.is_in_other_job;
    if (!wait.is_message()) row.waits_for = find_awaited(answers, wait, row.ranks, row.waits_for);
    row.any_would_do = wait.is_message() && row.waits_for.empty() && !wait.is_in_other_job;
    if (row.any_would_do) row.waits_for = find_possible_senders(answers, wait, row.ranks);
    if (!wait.is_message() && row.time >= survey::kLongWait && !row.waits_for.empty() &&
        row.ranks.includes(row.waits_for))
      overview.stuck_in_call |= row.ranks;
    if (wait.on_device && !wait.is_in_other_job && row.time >= survey::kLongWait) {
      overview.behind_on_stream |=
          (row.waits_for & answers.answered) - find_late(answers, wait) - row.ranks;
    }
    overview.rows.push_back(std::move(row));
  }
  std::stable_sort(overview.rows.begin(), overview.rows.end(), [](const auto& a, const auto& b) {
    return std::pair(-a.ranks.size(), a.ranks.list()) < std::pair(-b.ranks.size(), b.ranks.list());
  });
}

void add_other_rows(const Answers& answers, Overview& overview) {
  std::map<survey::LastCall, size_t> index;
  for (const auto& [rank, answer] : answers.ranks) {
    if (!answer.waits.empty()) continue;
    const auto [entry, is_new] = index.try_emplace(answer.last_call, overview.rows.size());
    if (is_new) {
      overview.rows.push_back({answer.last_call.is_running ? State::running : State::not_waiting,
                               {},
                               number_of(overview, answer.last_call.group),
                               answer.last_call.call,
                               answer.idle});
    }
    RankRow& row = overview.rows[entry->second];
    row.ranks.insert(rank);
    row.time = std::min(row.time, answer.idle);
  }
  RankSet rest = Membership::whole_job(answers.size())->set() - answers.answered;
  const auto add = [&](State state, const RankSet& ranks) {
    if (ranks.intersects(rest)) overview.rows.push_back({state, ranks & rest});
    rest = rest - ranks;
  };
  add(State::stopped, answers.stopped);
  add(State::ended, answers.dead);
  add(State::unreachable, answers.unreachable);
  add(State::no_answer, RankSet(rest));
}

// Follows the long waits to their ends. On the way a short wait counts too: a rank in a slow
// pipeline is late, though it has never waited long.
void find_culprits(Overview& overview) {
  RankSet awaited;
  RankSet passing_on;  // They wait for a known rank.
  RankSet waiting;
  for (const RankRow& row : overview.rows) {
    if (row.state != State::waiting) continue;
    waiting |= row.ranks;
    if (!row.waits_for.empty()) passing_on |= row.ranks;
    if (row.time < survey::kLongWait) continue;
    overview.has_long_wait = true;
    awaited |= row.waits_for;
  }
  for (RankSet before; std::exchange(before, awaited) != awaited;) {
    for (const RankRow& row : overview.rows) {
      if (row.ranks.intersects(awaited)) awaited |= row.waits_for;
    }
  }
  // A rank that waits for an unknown one may well wait for one of the others.
  overview.culprits = awaited - waiting;
  if (overview.culprits.empty()) overview.culprits = awaited - passing_on;
}

void find_cycle(Overview& overview) {
  std::vector<const RankRow*> waits;
  RankSet waiting;
  for (const RankRow& row : overview.rows) {
    if (row.state != State::waiting || row.time < survey::kLongWait) continue;
    waits.push_back(&row);
    waiting |= row.ranks - overview.stuck_in_call;
  }
  // Strips the ranks at either end of a chain, until only cycles are left.
  for (overview.cycle = waiting;;) {
    RankSet sources;
    RankSet targets;
    for (const RankRow* row : waits) {
      if (!row->ranks.intersects(overview.cycle) || !row->waits_for.intersects(overview.cycle))
        continue;
      sources |= row->ranks;
      targets |= row->waits_for;
    }
    const RankSet kept = overview.cycle & sources & targets;
    if (std::exchange(overview.cycle, kept) == kept) return;
  }
}

// The shares of the time for which ranks have waited, by rank.
using Shares = std::map<int, double>;

// `in_group` has the ranks that take part in one group, and `in_all` their waits in any.
std::optional<Rates::Straggler> find_straggler(const Shares& in_group, const Shares& in_all) {
  std::vector<double> sorted;
  std::pair least(1.0, -1);
  for (const auto& [rank, share] : in_group) {
    sorted.push_back(std::min(share, 1.0));
    least = std::min(least, {in_all.at(rank), rank});
  }
  std::sort(sorted.begin(), sorted.end());
  const double median = sorted[sorted.size() / 2];
  if (median - least.first < kMinStragglerLead) return std::nullopt;
  return Rates::Straggler{least.second, least.first, median};
}

}  // namespace

Overview make_overview(const Answers& answers) {
  Overview overview;
  overview.communicators = list_communicators(answers);
  add_waiting_rows(answers, overview);
  add_other_rows(answers, overview);
  find_culprits(overview);
  find_cycle(overview);
  overview.behind_on_stream = overview.behind_on_stream & overview.culprits;
  return overview;
}

Rates find_rates(const Answers& before, const Answers& after) {
  Rates rates;
  const double seconds = std::chrono::duration<double>(after.time - before.time).count();
  if (seconds <= 0) return rates;
  std::map<uint64_t, Shares> in_groups;
  Shares in_all;
  for (const int rank : (before.answered & after.answered).list()) {
    const auto& earlier_groups = before.ranks.at(rank).groups;
    for (const auto& [id, now] : after.ranks.at(rank).groups) {
      const auto found = earlier_groups.find(id);
      if (found == earlier_groups.end()) continue;
      const Answers::Counters& earlier = found->second;
      const auto calls = static_cast<double>(now.counters.calls - earlier.counters.calls);
      const auto bytes = static_cast<double>(now.counters.bytes - earlier.counters.bytes);
      Rates::OfGroup& group = rates.groups[id];
      group = {std::max(group.calls_per_second, calls / seconds),
               std::max(group.bytes_per_second, bytes / seconds)};
      const double share =
          std::max(static_cast<int32_t>(now.waited_ms - earlier.waited_ms), 0) / 1000.0 / seconds;
      in_all[rank] += share;
      // A rank that neither calls nor waits takes no part, and so holds nobody up.
      if (calls > 0 || share > 0) in_groups[id][rank] = share;
    }
  }
  const auto lead = [](const Rates::Straggler& one) { return one.others_share - one.own_share; };
  for (const auto& [id, in_group] : in_groups) {
    const auto straggler = find_straggler(in_group, in_all);
    if (straggler && (!rates.straggler || lead(*straggler) > lead(*rates.straggler)))
      rates.straggler = straggler;
  }
  return rates;
}

}  // namespace tutti::status
