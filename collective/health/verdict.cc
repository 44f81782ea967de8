#include "collective/health/verdict.h"

#include <algorithm>
#include <map>

#include "core/error.h"

namespace tutti {
namespace {

// Ranks that did the same. Those without a call had closed the communicator.
struct Side {
  std::optional<Call> call;
  std::vector<int> ranks;
};

std::optional<Call> call_of(const Report& report, uint64_t sequence) {
  for (const Call& call : report.calls) {
    if (call.sequence == sequence) return call;
  }
  return std::nullopt;
}

std::string name_call(uint64_t sequence) {
  return sequence == 0 ? "a send or receive" : fmt::format("call {}", sequence);
}

// A line for each of the rank's last sends and receives.
std::string list_errands(const std::vector<Witness>& ranks, int rank) {
  if (!ranks[rank].report) return {};
  const std::vector<Errand>& errands = ranks[rank].report->errands;
  std::string text = fmt::format("\n  rank {} {}", rank,
                                 errands.empty() ? "has made no send or receive" : "last called");
  for (const Errand& errand : errands) text += "\n    " + describe(errand);
  return text;
}

std::vector<Side> sides_at(const std::vector<Witness>& ranks, uint64_t sequence) {
  std::vector<Side> sides;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const auto& report = ranks[rank].report;
    if (!report) continue;
    const auto call = call_of(*report, sequence);
    if (!call && !(report->closed && report->latest < sequence)) continue;
    auto side = std::find_if(sides.begin(), sides.end(), [&](const Side& other) {
      return other.call && call ? other.call->stamp == call->stamp : !other.call && !call;
    });
    if (side == sides.end()) side = sides.insert(side, {call, {}});
    side->ranks.push_back(rank);
  }
  // The majority first. On a tie, a rank that made a good call is the one in the right.
  const auto weight = [](const Side& side) {
    return std::pair(side.ranks.size(), side.call && side.call->collective != Collective::refused);
  };
  std::stable_sort(sides.begin(), sides.end(),
                   [&](const Side& a, const Side& b) { return weight(a) > weight(b); });
  return sides;
}

Error describe_disagreement(const std::vector<Witness>& ranks, const std::vector<Side>& sides,
                            uint64_t sequence) {
  const auto &first = sides[0].call, &second = sides[1].call;
  const bool one_collective = std::all_of(sides.begin(), sides.end(), [&](const Side& side) {
    return first && side.call && side.call->collective == first->collective;
  });
  const char* field =
      first && second ? first_difference(*first, *second) : "some have closed the communicator";
  std::string message =
      fmt::format("ranks disagree on call {}{}: {}", sequence,
                  one_collective ? fmt::format(" ({})", name(first->collective)) : "",
                  field != nullptr ? field : "an earlier call");
  std::vector<int> minority;
  for (const Side& side : sides) {
    std::string what =
        side.call ? describe_arguments(*side.call)
                  : fmt::format("closed after call {}", ranks[side.ranks[0]].report->latest);
    if (side.call && !one_collective)
      what = name(side.call->collective) + (what.empty() ? "" : ": " + what);
    message += fmt::format("\n  {}   {}", name_ranks(ranks, side.ranks), what);
    if (&side != sides.data())
      minority.insert(minority.end(), side.ranks.begin(), side.ranks.end());
  }
  if (const auto before = call_of(*ranks[sides[0].ranks[0]].report, sequence - 1))
    message += "\n  before it   " + describe(*before);
  std::sort(minority.begin(), minority.end());
  return {ErrorCode::mismatch, message, minority};
}

// The end of the chain of ranks that wait for each other.
int follow_waits(const std::vector<Witness>& ranks, int peer) {
  for (size_t hops = 0; hops < ranks.size(); ++hops) {
    const auto& report = ranks[peer].report;
    if (!report || report->waits_for < 0) return peer;
    peer = report->waits_for;
  }
  return -1;
}

}  // namespace

std::string name_ranks(const std::vector<Witness>& witnesses, const std::vector<int>& ranks) {
  return describe_ranks(ranks) +
         (ranks.size() == 1 ? fmt::format(" ({})", witnesses[ranks[0]].label) : "");
}

std::optional<Error> find_disagreement(const std::vector<Witness>& ranks, uint64_t sequence) {
  // Counting down, since another rank may name the largest number.
  for (uint64_t left = std::min(sequence, Report::kCalls); left > 0; --left) {
    const uint64_t at = sequence - left + 1;
    const std::vector<Side> sides = sides_at(ranks, at);
    if (sides.size() > 1) return describe_disagreement(ranks, sides, at);
  }
  return std::nullopt;
}

Error explain_delay(const std::vector<Witness>& ranks, int rank, const Stall& stall) {
  std::vector<int> mute;
  std::map<uint64_t, std::vector<int>> late;  // By their latest call.
  std::vector<int> suspects;
  // A send or receive needs only the rank at the end of its chain.
  const int last = stall.peer < 0 ? -1 : follow_waits(ranks, stall.peer);
  for (int other = 0; other < std::ssize(ranks); ++other) {
    const auto& report = ranks[other].report;
    const bool matters = stall.sequence != 0 || stall.peer < 0 || other == last;
    if (matters && ranks[other].fate == Fate::alive && (!report || report->latest < stall.sequence))
      suspects.push_back(other);
  }
  // A rank that is held up in an earlier call is late only because another is.
  const auto is_held_up = [&](int other) {
    return ranks[other].report && ranks[other].report->waits_for != Report::kNobody;
  };
  if (!std::all_of(suspects.begin(), suspects.end(), is_held_up))
    std::erase_if(suspects, is_held_up);
  for (const int other : suspects)
    (ranks[other].report ? late[ranks[other].report->latest] : mute).push_back(other);
  const auto call = call_of(ranks[rank].report.value_or(Report()), stall.sequence);
  std::string message = fmt::format("{}{} has waited {}", name_call(stall.sequence),
                                    call ? fmt::format(" ({})", name(call->collective)) : "",
                                    describe(std::min(stall.age, stall.timeout)));
  if (!mute.empty())
    message += fmt::format("\n  {}   no answer: stopped, or cut off", name_ranks(ranks, mute));
  for (const auto& [latest, those] : late) {
    message += fmt::format("\n  {}   not yet in this call", name_ranks(ranks, those));
    if (const auto made = call_of(*ranks[those[0]].report, latest))
      message += "; the last was " + describe(*made);
  }
  if (suspects.empty() && stall.peer >= 0) {
    suspects = {last < 0 ? stall.peer : last};
    message += fmt::format("\n  {}   {}", name_ranks(ranks, suspects),
                           last < 0              ? "waiting too: the ranks wait for each other"
                           : stall.sequence == 0 ? "has not made the matching call"
                           : call && !call->on_device
                               ? "made the call, but is slow in it"
                               : "made the call, but its stream has not reached it: other work, or "
                                 "another communicator's call, is ahead of it");
  }
  if (stall.sequence == 0) {
    message += list_errands(ranks, rank);
    if (stall.peer >= 0 && stall.peer != rank) message += list_errands(ranks, stall.peer);
  }
  return {ErrorCode::timeout, message, suspects};
}

std::optional<Error> find_deadlock(const std::vector<Witness>& ranks, int rank, Deadline now) {
  std::vector<int> stuck;
  std::vector<bool> can_act(ranks.size());
  for (int other = 0; other < std::ssize(ranks); ++other) {
    const auto& report = ranks[other].report;
    if (ranks[other].has_closed() || ranks[other].is_lost()) {
      can_act[other] = now - ranks[other].since < 500ms;  // Its last message may be on the way.
    } else {
      can_act[other] = !report || !report->closing || report->waits_for == Report::kNobody;
      if (!can_act[other]) stuck.push_back(other);
    }
  }
  const auto is_freed = [&](int other) {
    const int peer = ranks[other].report->waits_for;
    can_act[other] =
        peer >= 0 ? can_act[peer] : std::count(can_act.begin(), can_act.end(), true) > 0;
    return static_cast<bool>(can_act[other]);
  };
  while (std::erase_if(stuck, is_freed) > 0) {
  }
  if (can_act[rank]) return std::nullopt;
  return Error(
      ErrorCode::mismatch,
      fmt::format("{} closed the communicator with a send or receive open that nobody will match{}",
                  describe_ranks(stuck), list_errands(ranks, rank)),
      stuck);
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
