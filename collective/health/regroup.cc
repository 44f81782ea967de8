#include "collective/health/regroup.h"

#include <algorithm>

#include "collective/health/verdict.h"
#include "core/error.h"

namespace tutti {
namespace {
constexpr auto kSecondChance = 1s;
constexpr auto kTimeToReply = 1500ms;
}  // namespace

void Regroup::begin(std::vector<int> suspects, int rivals, milliseconds timeout, Deadline now) {
  begun_ = true;
  suspects_ = std::move(suspects);
  outside_rivals_ = rivals;
  suspects_due_ = now + kSecondChance;
  all_due_ = now + timeout;
}

void Regroup::withdraw(const Error& reason, const Tell& tell) {
  if (outcome_) return;
  outcome_ = reason;
  tell({.kind = Notice::Kind::withdrawal});
}

void Regroup::hear(const Notice& notice, const std::vector<Witness>& witnesses, const Tell& tell) {
  if (outcome_) return;
  leave_out_the_departed(witnesses);
  Member& sender = members_[notice.rank];
  if (notice.kind == Notice::Kind::withdrawal) {
    sender.left_out = sender.withdrawn = true;
    return;
  }
  // A decision had a majority, so it shuts this rank out whoever tells of it.
  const bool decided = notice.kind == Notice::Kind::decision;
  if (std::count(notice.ranks.begin(), notice.ranks.end(), rank_) > 0 &&
      (decided || !sender.left_out)) {
    return withdraw(
        {ErrorCode::timeout,
         fmt::format(
             "the others have shrunk the communicator without rank {}, which was late or cut off",
             rank_),
         {rank_}},
        tell);
  }
  if (sender.left_out) return;
  if (decided) return decide(notice.ranks, witnesses, tell);
  sender.proposal = notice.ranks;
  for (const int rank : notice.ranks) members_[rank].left_out = true;
}

void Regroup::tick(const std::vector<Witness>& witnesses, const Tell& tell, Deadline now) {
  if (!begun_ || outcome_) return;
  leave_out_the_departed(witnesses);
  leave_out_the_late(now);
  const std::vector<int> out = left_out();
  if (std::exchange(members_[rank_].proposal, out) != out) {
    settled_ = now + kTimeToReply;
    tell({.kind = Notice::Kind::proposal, .ranks = out});
  }
  const auto agrees = [&](const Member& member) {
    return member.left_out || member.proposal == out;
  };
  if (!std::all_of(members_.begin(), members_.end(), agrees)) return;

  const std::vector<int> rivals = rivals_among(out, witnesses);
  const size_t survivors = members_.size() - out.size();
  if (survivors > rivals.size() + outside_rivals_) return decide(out, witnesses, tell);
  if (now < settled_) return;  // Rivals may yet withdraw.
  withdraw({ErrorCode::peer_lost,
            fmt::format("cannot shrink: only {} of the {} ranks that are not known to be dead have "
                        "come, which is no majority{}",
                        survivors, survivors + rivals.size() + outside_rivals_,
                        rivals.empty() ? ""
                                       : "\n  " + name_ranks(witnesses, rivals) +
                                             "   stopped or cut off, and may go on as the job"),
            rivals},
           tell);
}

void Regroup::leave_out_the_departed(const std::vector<Witness>& witnesses) {
  for (int rank = 0; rank < std::ssize(members_); ++rank) {
    members_[rank].left_out |=
        rank != rank_ && (witnesses[rank].is_lost() || witnesses[rank].has_closed());
  }
}

void Regroup::leave_out_the_late(Deadline now) {
  const auto& own = members_[rank_].proposal;
  if (own != left_out()) return;  // The others are yet to hear of the change.
  for (int rank = 0; rank < std::ssize(members_); ++rank) {
    Member& member = members_[rank];
    const bool suspect = std::binary_search(suspects_.begin(), suspects_.end(), rank);
    member.left_out |= member.proposal
                           ? member.proposal != own && now >= std::max(all_due_, settled_)
                           : now >= (suspect ? suspects_due_ : all_due_);
  }
}

std::vector<int> Regroup::left_out() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(members_); ++rank) {
    if (members_[rank].left_out) ranks.push_back(rank);
  }
  return ranks;
}

// A silent rank stays a rival whatever is heard of it later: it may have gone on, and finished.
std::vector<int> Regroup::rivals_among(const std::vector<int>& ranks,
                                       const std::vector<Witness>& witnesses) const {
  std::vector<int> rivals = ranks;
  std::erase_if(rivals, [&](int rank) {
    const Witness& witness = witnesses[rank];
    return members_[rank].withdrawn ||
           (witness.fate != Fate::silent && (witness.is_lost() || witness.has_closed()));
  });
  return rivals;
}

void Regroup::decide(const std::vector<int>& left_out, const std::vector<Witness>& witnesses,
                     const Tell& tell) {
  Survivors survivors{{},
                      outside_rivals_ + static_cast<int>(rivals_among(left_out, witnesses).size())};
  for (int rank = 0; rank < std::ssize(members_); ++rank) {
    if (!std::binary_search(left_out.begin(), left_out.end(), rank))
      survivors.ranks.push_back(rank);
  }
  outcome_ = std::move(survivors);
  tell({.kind = Notice::Kind::decision, .ranks = left_out});
}

}  // namespace tutti
