#include "collective/health/diagnosis.h"

namespace tutti {
namespace {

// Ranks that did the same. Those without a call had closed the communicator.
struct Side {
  const Call* call;
  const History* history;
  RankSet ranks;
};

std::string name_call(uint64_t sequence) {
  return sequence == 0 ? "a send or receive" : fmt::format("call {}", sequence);
}

const History* history_of(const Evidence& evidence, int rank) {
  const auto found = evidence.answers.find(rank);
  return found == evidence.answers.end() ? nullptr : found->second.history.get();
}

// A line for each of the rank's last sends and receives.
std::string list_p2p_records(const Evidence& evidence, int rank) {
  const History* history = history_of(evidence, rank);
  if (history == nullptr) return {};
  std::string text =
      fmt::format("\n  {} {}", evidence.names.brief({rank}),
                  history->p2p_records.empty() ? "has made no send or receive" : "last called");
  for (const P2pRecord& p2p_record : history->p2p_records) text += "\n    " + describe(p2p_record);
  return text;
}

std::vector<Side> sides_at(const Evidence& evidence, uint64_t sequence) {
  std::vector<Side> sides;
  const auto side_of = [&](const History& history) -> RankSet& {
    const Call* call = history.find(sequence);
    for (Side& side : sides) {
      if (side.call != nullptr && call != nullptr ? side.call->signature == call->signature
                                                  : side.call == call)
        return side.ranks;
    }
    return sides.emplace_back(Side{call, &history, {}}).ranks;
  };
  for (const auto& [rank, answer] : evidence.answers) {
    if (answer.history && answer.history->find(sequence) != nullptr)
      side_of(*answer.history).insert(rank);
  }
  for (const auto& [ranks, closure] : evidence.departures) {
    if (closure.history.find(sequence) != nullptr || closure.history.latest < sequence)
      side_of(closure.history) |= ranks;
  }
  // The majority first. On a tie, a rank that made a good call is the one in the right.
  const auto weight = [&](const Side& side) {
    return std::tuple(side.ranks.size(),
                      side.call != nullptr && side.call->collective != Collective::refused,
                      -evidence.names.members.ranks_of(side.ranks).at(0));
  };
  std::sort(sides.begin(), sides.end(),
            [&](const Side& a, const Side& b) { return weight(a) > weight(b); });
  return sides;
}

Failure describe_disagreement(const Names& names, const std::vector<Side>& sides,
                              uint64_t sequence) {
  constexpr size_t kMaxLines = 32;
  const Call* first = sides[0].call;
  const Call* second = sides[1].call;
  const bool one_collective = std::all_of(sides.begin(), sides.end(), [&](const Side& side) {
    return first != nullptr && side.call != nullptr && side.call->collective == first->collective;
  });
  const char* field = first != nullptr && second != nullptr ? first_difference(*first, *second)
                                                            : "some have closed the communicator";
  Failure failure{ErrorCode::mismatch,
                  fmt::format("ranks disagree on call {}{}: {}", sequence,
                              one_collective ? fmt::format(" ({})", name(first->collective)) : "",
                              field != nullptr ? field : "an earlier call")};
  for (const Side& side : std::span(sides).subspan(1)) failure.culprits |= side.ranks;
  for (const Side& side : std::span(sides).first(std::min(sides.size(), kMaxLines))) {
    std::string what = side.call != nullptr
                           ? describe_arguments(*side.call)
                           : fmt::format("closed after call {}", side.history->latest);
    if (side.call != nullptr && !one_collective)
      what = name(side.call->collective) + (what.empty() ? "" : ": " + what);
    failure.message += fmt::format("\n  {}   {}", names.of(side.ranks), what);
  }
  if (sides.size() > kMaxLines)
    failure.message += fmt::format("\n  and {} more kinds of call", sides.size() - kMaxLines);
  if (const Call* before = sides[0].history->find(sequence - 1))
    failure.message += "\n  before it   " + describe(*before);
  return failure;
}

// Follows ranks that wait for each other, through any group, to the one that waits for nobody.
class WaitChains {
 public:
  static constexpr int kCircle = -1;

  // A wait much shorter than `delay` does not explain it.
  WaitChains(const Evidence& evidence, Clock::duration delay)
      : answers_(evidence.answers), least_(std::min<Clock::duration>(delay / 2, 500ms)) {}

  // Report::kNobody for a rank that has not answered.
  int awaited_by(int rank) const {
    const auto found = answers_.find(rank);
    if (found == answers_.end() || milliseconds(found->second.report.waited_ms) < least_)
      return Report::kNobody;
    return found->second.report.waits_for;
  }

  int end_of(int rank) {
    std::vector<int> path;
    // A rank on the path is marked as part of a circle until the path has an end.
    while (awaited_by(rank) >= 0 && ends_.try_emplace(rank, kCircle).second)
      rank = awaited_by(path.emplace_back(rank));
    const int end = awaited_by(rank) >= 0 ? ends_[rank] : rank;
    for (const int passed : path) ends_[passed] = end;
    return end;
  }

 private:
  const std::map<int, Testimony>& answers_;
  Clock::duration least_;
  std::map<int, int> ends_;
};

// Who holds a wait up, by the strength of the evidence.
struct Delayers {
  RankSet late;       // Their answers show that they have not made the call, or what it waits for.
  RankSet stopped;    // Somebody waits for them, and they do not answer.
  RankSet entangled;  // They are late, but wait in turn, and the waits lead to nobody.
  RankSet slow;       // They have made the call.
};

RankSet find_unanswered(const Evidence& evidence, const RankSet& among) {
  RankSet ranks;
  for (const int rank : (among - evidence.departed).list()) {
    if (!evidence.answers.contains(rank)) ranks.insert(rank);
  }
  return ranks;
}

Delayers find_delayers(const Evidence& evidence, const Stall& stall) {
  const Membership& members = evidence.names.members;
  RankSet late;
  RankSet awaited;
  if (stall.peer >= 0) (stall.sequence == 0 ? late : awaited).insert(members.job_rank(stall.peer));
  for (const int rank : stall.missing) awaited.insert(members.job_rank(rank));
  for (const auto& [rank, answer] : evidence.answers) {
    if (stall.sequence == 0 || !members.set().contains(rank) || evidence.departed.contains(rank))
      continue;
    if (!answer.history || answer.history->latest < stall.sequence)
      late.insert(rank);
    else if (members.set().contains(answer.report.waits_for))
      awaited.insert(answer.report.waits_for);
  }

  Delayers found;
  WaitChains chains(evidence, stall.age());
  for (const int rank : (late | awaited).list()) {
    const int end = chains.end_of(rank);
    const bool leads_nowhere =
        end == WaitChains::kCircle || chains.awaited_by(end) != Report::kNobody;
    if (!leads_nowhere && !evidence.answers.contains(end))
      found.stopped.insert(end);
    else if (late.contains(rank))
      leads_nowhere ? found.entangled.insert(rank) : found.late.insert(end);
    else if (rank == members.job_rank(stall.peer))
      leads_nowhere ? found.entangled.insert(rank) : found.slow.insert(end);
  }
  // Waits may lead nowhere though they have a cause: a rank reports only one of those that it waits
  // for, and none in NCCL or in a receive from any source.
  if (found.late.empty() && found.stopped.empty() && (stall.peer < 0 || !found.entangled.empty()))
    found.stopped =
        find_unanswered(evidence, found.entangled.empty() ? members.set() : evidence.around);
  return found;
}

std::string list_the_late(const Evidence& evidence, const RankSet& late, uint64_t sequence) {
  std::map<uint64_t, RankSet> by_latest;
  RankSet elsewhere;
  for (const int rank : late.list()) {
    const History* history = history_of(evidence, rank);
    const bool is_behind = history != nullptr && history->latest < sequence;
    (is_behind ? by_latest[history->latest] : elsewhere).insert(rank);
  }
  std::string text;
  for (const auto& [latest, ranks] : by_latest) {
    text += fmt::format("\n  {}   not yet in this call", evidence.names.of(ranks));
    if (const Call* made = history_of(evidence, ranks.list()[0])->find(latest))
      text += "; the last was " + describe(*made);
  }
  if (elsewhere.empty()) return text;
  return text + fmt::format("\n  {}   has not made the matching call, or one that it waits for",
                            evidence.names.of(elsewhere));
}

}  // namespace

std::string Names::brief(const RankSet& ranks) const {
  const std::vector<int> inside = members.ranks_of(ranks);
  const std::vector<int> outside = (ranks - members.set()).list();
  if (outside.empty()) return describe_ranks(inside);
  return (inside.empty() ? "" : describe_ranks(inside) + ", and ") + describe_ranks(outside) +
         " of the job";
}

std::string Names::of(const RankSet& ranks) const {
  if (ranks.size() != 1) return brief(ranks);
  return fmt::format("{} ({})", brief(ranks), job.layout->labels.at(ranks.end() - 1));
}

std::optional<Failure> find_disagreement(const Evidence& evidence, uint64_t sequence) {
  // Counting down, since another rank may name the largest number.
  for (uint64_t left = std::min(sequence, History::kCalls); left > 0; --left) {
    const uint64_t at = sequence - left + 1;
    const std::vector<Side> sides = sides_at(evidence, at);
    if (sides.size() > 1) return describe_disagreement(evidence.names, sides, at);
  }
  return std::nullopt;
}

Failure explain_delay(const Evidence& evidence, const Stall& stall) {
  const Names& names = evidence.names;
  const History* own = history_of(evidence, names.job.rank);
  const Call* call = own != nullptr ? own->find(stall.sequence) : nullptr;
  const auto waited = std::chrono::duration_cast<milliseconds>(stall.age());
  std::string message =
      fmt::format("{}{} has waited {}", name_call(stall.sequence),
                  call != nullptr ? fmt::format(" ({})", name(call->collective)) : "",
                  describe(std::min(waited, stall.timeout)));
  const auto add_line = [&](const RankSet& ranks, std::string_view what) {
    if (!ranks.empty()) message += fmt::format("\n  {}   {}", names.of(ranks), what);
  };

  const Delayers found = find_delayers(evidence, stall);
  RankSet culprits = found.late | found.stopped;
  add_line(found.stopped, "no answer: stopped, or cut off");
  message += list_the_late(evidence, found.late, stall.sequence);
  if (culprits.empty() && !found.entangled.empty()) {
    culprits = found.entangled;
    add_line(culprits, "waiting too: the ranks wait for each other");
    if (call != nullptr && call->on_device)
      message += "; another communicator's call may be ahead of this one on a stream";
  } else if (culprits.empty()) {
    culprits = found.slow;
    add_line(culprits, call != nullptr && !call->on_device
                           ? "made the call, but is slow in it"
                           : "made the call, but its stream has not reached it: other work, or "
                             "another communicator's call, is ahead of it");
  }

  const RankSet unknown = find_unanswered(evidence, names.members.set()) - culprits;
  add_line(unknown, "no answer either, but not known to hold anybody up");
  if (stall.sequence == 0) {
    const int peer = names.members.job_rank(stall.peer);
    message += list_p2p_records(evidence, names.job.rank);
    if (peer != names.job.rank) message += list_p2p_records(evidence, peer);
  }
  return {ErrorCode::timeout, message, culprits, culprits | unknown};
}

std::optional<Failure> find_deadlock(const Evidence& evidence) {
  const Names& names = evidence.names;
  RankSet stuck;
  for (const auto& [rank, answer] : evidence.answers) {
    if (answer.report.is_stuck_closing != 0 && answer.history) stuck.insert(rank);
  }
  // A rank is free if it waits for one that is.
  for (RankSet freed = names.members.set() - evidence.departed - stuck; !freed.empty();) {
    stuck = stuck - freed;
    const RankSet just_freed = std::exchange(freed, {});
    for (const int rank : stuck.list()) {
      const int peer = evidence.answers.at(rank).report.waits_for;
      if (peer < 0 || just_freed.contains(peer)) freed.insert(rank);
    }
  }
  if (!stuck.contains(names.job.rank)) return std::nullopt;
  return Failure{
      ErrorCode::mismatch,
      fmt::format("{} closed the communicator with a send or receive open that nobody will match{}",
                  names.brief(stuck), list_p2p_records(evidence, names.job.rank)),
      stuck};
}

bool is_any_late(const Evidence& evidence, uint64_t sequence) {
  return std::any_of(evidence.answers.begin(), evidence.answers.end(), [&](const auto& entry) {
    return entry.second.history && entry.second.history->latest < sequence;
  });
}

Failure name_the_lost(const Names& names, const RankSet& lost, const std::optional<Call>& call) {
  return {ErrorCode::peer_lost,
          fmt::format("lost {}: {}\n  {} was in {}", names.of(lost),
                      names.job.cause_of_loss(lost.list()[0]), names.brief({names.job.rank}),
                      call ? describe(*call) : "a send or receive"),
          lost};
}

Failure broken_connection(const Names& names, int peer, const std::string& cause) {
  return {ErrorCode::peer_lost,
          fmt::format("lost the connection from {} to {}: {}", names.of({names.job.rank}),
                      names.of({peer}), cause),
          {names.job.rank, peer}};
}

Failure closed_without_message(const Names& names, int peer) {
  const int own = names.job.rank;
  return {ErrorCode::mismatch,
          fmt::format("{} closed the communicator without the {} that {} waits for",
                      peer < 0 ? "all other ranks" : names.of({peer}),
                      peer < 0 ? "send" : "send or receive", names.brief({own})),
          {peer < 0 ? own : peer}};
}

Error called_shrink(int rank) {
  return {ErrorCode::aborted, fmt::format("rank {} called shrink", rank), {rank}};
}

Error unexplained_timeout(uint64_t sequence, int peer) {
  if (peer < 0) return {ErrorCode::timeout, name_call(sequence) + " timed out"};
  return {ErrorCode::timeout,
          fmt::format("{} timed out waiting for rank {}", name_call(sequence), peer),
          {peer}};
}

Error unpaired_counts(const Call& call, int source, size_t sent, int target, size_t expected) {
  const size_t unit = size_of(call.type);
  return {
      ErrorCode::mismatch,
      fmt::format(
          "ranks disagree on call {} ({}): rank {} sends {} elements to rank {}, which expects {}",
          call.sequence, name(call.collective), source, sent / unit, target, expected / unit),
      {std::min(source, target), std::max(source, target)}};
}

Error unexplained_mismatch(uint64_t sequence, int peer) {
  if (sequence == 0) {
    return {ErrorCode::mismatch,
            fmt::format("device data from rank {} differs from its receive in count, type or tag; "
                        "device messages arrive in the order sent",
                        peer),
            {peer}};
  }
  return {ErrorCode::mismatch,
          fmt::format("rank {} is not in call {}: do the ranks replay different graphs?", peer,
                      sequence),
          {peer}};
}

}  // namespace tutti
