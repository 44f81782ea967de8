#include "collective/health/verdict.h"

#include <algorithm>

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

std::string name_ranks(const std::vector<Witness>& witnesses, const std::vector<int>& ranks) {
  return describe_ranks(ranks) +
         (ranks.size() == 1 ? fmt::format(" ({})", witnesses[ranks[0]].label) : "");
}

std::string name_call(uint64_t sequence) {
  return sequence == 0 ? "a send or receive" : fmt::format("call {}", sequence);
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

std::optional<Error> find_disagreement(const std::vector<Witness>& ranks, uint64_t sequence) {
  for (uint64_t at = sequence - std::min(sequence, Report::kCalls) + 1; at <= sequence; ++at) {
    const std::vector<Side> sides = sides_at(ranks, at);
    if (sides.size() > 1) return describe_disagreement(ranks, sides, at);
  }
  return std::nullopt;
}

Error explain_delay(const std::vector<Witness>& ranks, const Stall& stall) {
  std::vector<int> silent;
  std::vector<int> late;
  std::vector<int> suspects;
  std::string collective;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const auto& report = ranks[rank].report;
    if (!report || report->latest < stall.sequence) {
      (report ? late : silent).push_back(rank);
      suspects.push_back(rank);
    } else if (const auto call = call_of(*report, stall.sequence)) {
      collective = fmt::format(" ({})", name(call->collective));
    }
  }
  std::string message = fmt::format("{}{} has waited {}", name_call(stall.sequence), collective,
                                    describe(std::min(stall.age, stall.timeout)));
  if (!silent.empty())
    message += fmt::format("\n  {}   no answer: stopped, or cut off", name_ranks(ranks, silent));
  if (!late.empty())
    message += fmt::format("\n  {}   not yet in this call", name_ranks(ranks, late));
  if (suspects.empty() && stall.peer >= 0) {
    const int last = follow_waits(ranks, stall.peer);
    suspects = {last < 0 ? stall.peer : last};
    message += fmt::format("\n  {}   {}", name_ranks(ranks, suspects),
                           last < 0 ? "waiting too: the ranks wait for each other"
                           : stall.sequence == 0
                               ? "has not made the matching call"
                               : "made the call, but its stream has not reached it: other work, or "
                                 "another communicator's call, is ahead of it");
  }
  return {ErrorCode::timeout, message, suspects};
}

Error unexplained_timeout(uint64_t sequence, int peer) {
  if (peer < 0) return {ErrorCode::timeout, name_call(sequence) + " timed out"};
  return {ErrorCode::timeout,
          fmt::format("{} timed out waiting for rank {}", name_call(sequence), peer),
          {peer}};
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
