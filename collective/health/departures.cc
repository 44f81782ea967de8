#include "collective/health/departures.h"

#include <algorithm>

#include "collective/health/verdict.h"
#include "core/error.h"

namespace tutti {
namespace {

// How long what a rank sent before it left has to arrive.
constexpr auto kInFlight = 200ms;
constexpr auto kInFlightFromClosed = 500ms;

Error name_the_lost(const std::vector<Witness>& ranks, const std::vector<int>& culprits, int rank,
                    const std::optional<Call>& call) {
  std::string message =
      fmt::format("lost {}: {}\n  rank {} was in {}", name_ranks(ranks, culprits),
                  ranks[culprits[0]].cause, rank, call ? describe(*call) : "a send or receive");
  return {ErrorCode::peer_lost, message, culprits};
}

}  // namespace

std::vector<int> lost_ranks(const std::vector<Witness>& ranks) {
  std::vector<int> lost;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    if (ranks[rank].is_lost()) lost.push_back(rank);
  }
  return lost;
}

std::optional<Error> blame_the_departed(const std::vector<Witness>& ranks, int rank,
                                        const Stall& stall, const std::optional<Call>& call,
                                        Deadline now) {
  const std::vector<int> lost = lost_ranks(ranks);
  // These come first, since other ranks may have left because of them.
  std::vector<int> known = lost;
  std::erase_if(known, [&](int one) { return ranks[one].fate == Fate::gone; });
  if (!known.empty()) return name_the_lost(ranks, known, rank, call);

  const auto is_overdue = [&](const Witness& one) {
    return std::min<Clock::duration>(stall.age, now - one.since) >=
           (one.has_closed() ? kInFlightFromClosed : kInFlight);
  };
  if (stall.peer >= 0) {
    const Witness& peer = ranks[stall.peer];
    if (peer.is_lost() && (stall.broken || is_overdue(peer)))
      return name_the_lost(ranks, {stall.peer}, rank, call);
    if (stall.sequence != 0 || !peer.has_closed() || !is_overdue(peer)) return std::nullopt;
    return Error(
        ErrorCode::mismatch,
        fmt::format("{} closed the communicator without the send or receive that rank {} waits for",
                    name_ranks(ranks, {stall.peer}), rank),
        {stall.peer});
  }

  // NCCL does not say whom it waits for. A receive from any rank is content with any.
  const auto departed = std::count_if(ranks.begin(), ranks.end(), [&](const Witness& one) {
    return (one.is_lost() || (one.has_closed() && stall.sequence == 0)) && is_overdue(one);
  });
  if (stall.age < kInFlightFromClosed ||
      departed < (stall.sequence == 0 ? std::ssize(ranks) - 1 : 1))
    return std::nullopt;
  if (!lost.empty()) return name_the_lost(ranks, lost, rank, call);
  return Error(
      ErrorCode::mismatch,
      fmt::format("all other ranks closed the communicator without the send that rank {} waits for",
                  rank),
      {rank});
}

std::optional<Error> blame_an_early_exit(const std::vector<Witness>& ranks, int rank,
                                         const Call& call) {
  const std::vector<int> lost = lost_ranks(ranks);
  const bool one_is_late = std::any_of(ranks.begin(), ranks.end(), [&](const Witness& one) {
    return one.report && one.report->latest < call.sequence;
  });
  if (lost.empty() || !one_is_late || !needs_every_rank(call)) return std::nullopt;
  return name_the_lost(ranks, lost, rank, call);
}

}  // namespace tutti
