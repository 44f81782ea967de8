#include "collective/health/diagnosis.h"

namespace tutti {
namespace {

// Ranks that made the same call at one sequence number. A null `call` means that they had closed
// the communicator before it.
struct CallVariant {
  const Call* call;
  const History* history;
  RankSet ranks;
};

std::string name_call(uint64_t sequence) {
  return sequence == 0 ? "a send or receive" : fmt::format("call {}", sequence);
}

const History* history_of(const JobStatus& status, int rank) {
  const auto found = status.answers.find(rank);
  return found == status.answers.end() ? nullptr : found->second.history.get();
}

// A line for each of the rank's last sends and receives.
std::string list_p2p_records(const JobStatus& status, int rank) {
  const History* history = history_of(status, rank);
  if (history == nullptr) return {};
  std::string text =
      fmt::format("\n  {} {}", status.names.brief({rank}),
                  history->p2p_records.empty() ? "has made no send or receive" : "last called");
  for (const P2pRecord& p2p_record : history->p2p_records) text += "\n    " + describe(p2p_record);
  return text;
}

// Groups the ranks by what they did at call `sequence`. More than one variant is a mismatch.
std::vector<CallVariant> variants_at(const JobStatus& status, uint64_t sequence) {
  std::vector<CallVariant> variants;
  const auto ranks_of_variant = [&](const History& history) -> RankSet& {
    const Call* call = history.find(sequence);
    for (CallVariant& variant : variants) {
      if (variant.call != nullptr && call != nullptr ? variant.call->signature == call->signature
                                                     : variant.call == call)
        return variant.ranks;
    }
    return variants.emplace_back(CallVariant{call, &history, {}}).ranks;
  };
  for (const auto& [rank, answer] : status.answers) {
    if (answer.history && answer.history->find(sequence) != nullptr)
      ranks_of_variant(*answer.history).insert(rank);
  }
  for (const auto& [ranks, close_info] : status.close_records) {
    if (close_info.history.find(sequence) != nullptr || close_info.history.latest < sequence)
      ranks_of_variant(close_info.history) |= ranks;
  }
  // The largest variant comes first, and counts as right. Ties go to a valid call, and then to the
  // lowest rank.
  const auto weight = [&](const CallVariant& variant) {
    return std::tuple(variant.ranks.size(),
                      variant.call != nullptr && variant.call->collective != Collective::refused,
                      -status.names.members.ranks_of(variant.ranks).at(0));
  };
  std::sort(variants.begin(), variants.end(),
            [&](const CallVariant& a, const CallVariant& b) { return weight(a) > weight(b); });
  return variants;
}

Failure describe_disagreement(const RankNames& names, const std::vector<CallVariant>& variants,
                              uint64_t sequence) {
  constexpr size_t kMaxLines = 32;
  const Call* first = variants[0].call;
  const Call* second = variants[1].call;
  const bool one_collective =
      std::all_of(variants.begin(), variants.end(), [&](const CallVariant& variant) {
        return first != nullptr && variant.call != nullptr &&
               variant.call->collective == first->collective;
      });
  const char* field = first != nullptr && second != nullptr ? first_difference(*first, *second)
                                                            : "some have closed the communicator";
  Failure failure{ErrorCode::mismatch,
                  fmt::format("ranks disagree on call {}{}: {}", sequence,
                              one_collective ? fmt::format(" ({})", name(first->collective)) : "",
                              field != nullptr ? field : "an earlier call")};
  for (const CallVariant& variant : std::span(variants).subspan(1))
    failure.culprits |= variant.ranks;
  for (const CallVariant& variant :
       std::span(variants).first(std::min(variants.size(), kMaxLines))) {
    std::string what = variant.call != nullptr
                           ? describe_arguments(*variant.call)
                           : fmt::format("closed after call {}", variant.history->latest);
    if (variant.call != nullptr && !one_collective)
      what = name(variant.call->collective) + (what.empty() ? "" : ": " + what);
    failure.message += fmt::format("\n  {}   {}", names.of(variant.ranks), what);
  }
  if (variants.size() > kMaxLines)
    failure.message += fmt::format("\n  and {} more kinds of call", variants.size() - kMaxLines);
  if (const Call* before = variants[0].history->find(sequence - 1))
    failure.message += "\n  before it   " + describe(*before);
  return failure;
}

// Follows the wait-for graph, through any group, to the rank at the end of each chain.
class WaitChains {
 public:
  static constexpr int kCycle = -1;
  // A wait of this length always counts, however long the delay.
  static constexpr auto kSignificantWait = 500ms;

  // A wait much shorter than `delay` cannot explain that delay, and is ignored.
  WaitChains(const JobStatus& status, Clock::duration delay)
      : answers_(status.answers),
        min_wait_(std::min<Clock::duration>(delay / 2, kSignificantWait)) {}

  // Report::kNobody for a rank that has not answered.
  int awaited_by(int rank) const {
    const auto found = answers_.find(rank);
    if (found == answers_.end() || milliseconds(found->second.report.waited_ms) < min_wait_)
      return Report::kNobody;
    return found->second.report.waits_for;
  }

  // The first rank along the chain that waits for no known rank, or kCycle.
  int end_of(int rank) {
    std::vector<int> path;
    // Ranks on the path are provisionally marked kCycle, which is the answer if the path meets
    // itself.
    while (awaited_by(rank) >= 0 && ends_.try_emplace(rank, kCycle).second)
      rank = awaited_by(path.emplace_back(rank));
    const int end = awaited_by(rank) >= 0 ? ends_[rank] : rank;
    for (const int passed : path) ends_[passed] = end;
    return end;
  }

 private:
  const std::map<int, RankStatus>& answers_;
  Clock::duration min_wait_;
  std::map<int, int> ends_;
};

// The ranks that hold up a wait, from the strongest evidence to the weakest.
struct Stragglers {
  RankSet late;     // Their answers show that they have not made the call, or what it waits for.
  RankSet stopped;  // Somebody waits for them, and they do not answer.
  RankSet blocked;  // They wait too, in a cycle or for an unknown rank.
  RankSet slow;     // They have made the call.
};

RankSet find_unanswered(const JobStatus& status, const RankSet& among) {
  RankSet ranks;
  for (const int rank : (among - status.departed).list()) {
    if (!status.answers.contains(rank)) ranks.insert(rank);
  }
  return ranks;
}

Stragglers find_stragglers(const JobStatus& status, const Stall& stall) {
  const Membership& members = status.names.members;
  RankSet late;
  RankSet awaited;
  if (stall.peer >= 0) (stall.is_message() ? late : awaited).insert(members.job_rank(stall.peer));
  for (const int rank : stall.missing) awaited.insert(members.job_rank(rank));
  for (const auto& [rank, answer] : status.answers) {
    if (stall.is_message() || !members.set().contains(rank) || status.departed.contains(rank))
      continue;
    if (!answer.history || answer.history->latest < stall.sequence)
      late.insert(rank);
    else if (members.set().contains(answer.report.waits_for))
      awaited.insert(answer.report.waits_for);
  }

  Stragglers found;
  WaitChains chains(status, stall.age());
  for (const int rank : (late | awaited).list()) {
    const int end = chains.end_of(rank);
    const bool is_inconclusive =
        end == WaitChains::kCycle || chains.awaited_by(end) != Report::kNobody;
    if (!is_inconclusive && !status.answers.contains(end))
      found.stopped.insert(end);
    else if (late.contains(rank))
      is_inconclusive ? found.blocked.insert(rank) : found.late.insert(end);
    else if (rank == members.job_rank(stall.peer))
      is_inconclusive ? found.blocked.insert(rank) : found.slow.insert(end);
  }
  // An inconclusive chain may still have a cause, since a rank reports only one of the ranks that
  // it waits for, and none in NCCL or in a receive from any source. Then blame the silent ranks.
  if (found.late.empty() && found.stopped.empty() && (stall.peer < 0 || !found.blocked.empty()))
    found.stopped =
        find_unanswered(status, found.blocked.empty() ? members.set() : status.outer_ranks);
  return found;
}

std::string list_late_ranks(const JobStatus& status, const RankSet& late, uint64_t sequence) {
  std::map<uint64_t, RankSet> by_latest;
  RankSet elsewhere;
  for (const int rank : late.list()) {
    const History* history = history_of(status, rank);
    const bool is_behind = history != nullptr && history->latest < sequence;
    (is_behind ? by_latest[history->latest] : elsewhere).insert(rank);
  }
  std::string text;
  for (const auto& [latest, ranks] : by_latest) {
    text += fmt::format("\n  {}   not yet in this call", status.names.of(ranks));
    if (const Call* made = history_of(status, ranks.list()[0])->find(latest))
      text += "; the last was " + describe(*made);
  }
  if (elsewhere.empty()) return text;
  return text + fmt::format("\n  {}   has not made the matching call, or one that it waits for",
                            status.names.of(elsewhere));
}

}  // namespace

std::string RankNames::brief(const RankSet& ranks) const {
  const std::vector<int> inside = members.ranks_of(ranks);
  const std::vector<int> outside = (ranks - members.set()).list();
  if (outside.empty()) return describe_ranks(inside);
  return (inside.empty() ? "" : describe_ranks(inside) + ", and ") + describe_ranks(outside) +
         " of the job";
}

std::string RankNames::of(const RankSet& ranks) const {
  if (ranks.size() != 1) return brief(ranks);
  return fmt::format("{} ({})", brief(ranks), job.layout->labels.at(ranks.end() - 1));
}

std::optional<Failure> find_disagreement(const JobStatus& status, uint64_t sequence) {
  // Oldest call first. The loop counts down, since `sequence` comes off the wire and may be
  // UINT64_MAX.
  for (uint64_t left = std::min(sequence, History::kCalls); left > 0; --left) {
    const uint64_t at = sequence - left + 1;
    const std::vector<CallVariant> variants = variants_at(status, at);
    if (variants.size() > 1) return describe_disagreement(status.names, variants, at);
  }
  return std::nullopt;
}

Failure explain_delay(const JobStatus& status, const Stall& stall) {
  const RankNames& names = status.names;
  const History* own = history_of(status, names.job.rank);
  const Call* call = own != nullptr ? own->find(stall.sequence) : nullptr;
  const auto waited = std::chrono::duration_cast<milliseconds>(stall.age());
  std::string message =
      fmt::format("{}{} has waited {}", name_call(stall.sequence),
                  call != nullptr ? fmt::format(" ({})", name(call->collective)) : "",
                  describe(std::min(waited, stall.timeout)));
  const auto add_line = [&](const RankSet& ranks, std::string_view what) {
    if (!ranks.empty()) message += fmt::format("\n  {}   {}", names.of(ranks), what);
  };

  const Stragglers found = find_stragglers(status, stall);
  RankSet culprits = found.late | found.stopped;
  add_line(found.stopped, "no answer: stopped, or cut off");
  message += list_late_ranks(status, found.late, stall.sequence);
  if (culprits.empty() && !found.blocked.empty()) {
    culprits = found.blocked;
    const std::vector<int> ranks = culprits.list();
    const bool are_behind = std::all_of(ranks.begin(), ranks.end(), [&](int rank) {
      const History* history = history_of(status, rank);
      return history != nullptr && history->latest < stall.sequence;
    });
    add_line(culprits, fmt::format("{}waiting too: the ranks wait for each other",
                                   are_behind ? "not yet in this call, and " : ""));
    if (call != nullptr && call->on_device)
      message += "; another communicator's call may be ahead of this one on a stream";
  } else if (culprits.empty()) {
    culprits = found.slow;
    add_line(culprits, call != nullptr && !call->on_device
                           ? "made the call, but is slow in it"
                           : "made the call, but its stream has not reached it: other work, or "
                             "another communicator's call, is ahead of it");
  }

  if (call != nullptr && call->on_device && found.late.empty() && found.stopped.empty()) {
    message +=
        "\n  Only 8 communicators (on peer and pinned; otherwise 4) can wait on a GPU at once. "
        "With more, call them in the same order on all ranks, or raise "
        "CUDA_DEVICE_MAX_CONNECTIONS and lower TUTTI_MAX_BLOCKS";
  }

  const RankSet unknown = find_unanswered(status, names.members.set()) - culprits;
  add_line(unknown, "no answer either, but not known to hold anybody up");
  if (stall.is_message()) {
    const int peer = names.members.job_rank(stall.peer);
    message += list_p2p_records(status, names.job.rank);
    if (peer != names.job.rank) message += list_p2p_records(status, peer);
  }
  return {ErrorCode::timeout, message, culprits, culprits | unknown};
}

std::optional<Failure> find_deadlock(const JobStatus& status) {
  const RankNames& names = status.names;
  RankSet stuck;
  for (const auto& [rank, answer] : status.answers) {
    if (answer.report.is_stuck_closing != 0 && answer.history) stuck.insert(rank);
  }
  // Remove each rank that waits for a rank that is not stuck. Those that remain are deadlocked.
  for (RankSet freed = names.members.set() - status.departed - stuck; !freed.empty();) {
    stuck = stuck - freed;
    const RankSet just_freed = std::exchange(freed, {});
    for (const int rank : stuck.list()) {
      const int peer = status.answers.at(rank).report.waits_for;
      if (peer < 0 || just_freed.contains(peer)) freed.insert(rank);
    }
  }
  if (!stuck.contains(names.job.rank)) return std::nullopt;
  return Failure{
      ErrorCode::mismatch,
      fmt::format("{} closed the communicator with a send or receive open that nobody will match{}",
                  names.brief(stuck), list_p2p_records(status, names.job.rank)),
      stuck};
}

bool is_any_late(const JobStatus& status, uint64_t sequence) {
  return std::any_of(status.answers.begin(), status.answers.end(), [&](const auto& entry) {
    return entry.second.history && entry.second.history->latest < sequence;
  });
}

Failure lost_ranks(const RankNames& names, const RankSet& lost, const std::optional<Call>& call,
                   std::string_view cause) {
  return {ErrorCode::peer_lost,
          fmt::format("lost {}: {}\n  {} was in {}", names.of(lost), cause,
                      names.brief({names.job.rank}), call ? describe(*call) : "a send or receive"),
          lost};
}

Failure broken_connection(const RankNames& names, int peer, const std::string& cause) {
  return {ErrorCode::peer_lost,
          fmt::format("lost the connection from {} to {}: {}", names.of({names.job.rank}),
                      names.of({peer}), cause),
          {names.job.rank, peer}};
}

Failure closed_without_message(const RankNames& names, int peer) {
  const int own = names.job.rank;
  return {ErrorCode::mismatch,
          fmt::format("{} closed the communicator without the {} that {} waits for",
                      peer < 0 ? "all other ranks" : names.of({peer}),
                      peer < 0 ? "send" : "send or receive", names.brief({own})),
          {peer < 0 ? own : peer}};
}

Failure closed_without_replay(const RankNames& names, int peer, uint64_t sequence) {
  return {ErrorCode::mismatch,
          fmt::format("{} closed the communicator without the replay of call {} that {} waits for",
                      names.of({peer}), sequence, names.brief({names.job.rank})),
          {peer}};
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
