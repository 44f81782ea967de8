#include "collective/health/watch.h"

#include <algorithm>

#include "core/error.h"

namespace tutti {
namespace {
constexpr auto kAskAfter = 100ms;
constexpr auto kWarnAfter = 1min;
constexpr auto kCensusTime = 500ms;
// A rank that is gone may have finished its part. Unless it is the one awaited, give it this long.
constexpr auto kBenefitOfDoubt = 500ms;
constexpr size_t kQueriesKept = 64;
}  // namespace

Watch::Watch(std::shared_ptr<Health> health, int rank, const std::vector<std::string>& labels,
             Log log, Tell tell)
    : health_(std::move(health)), rank_(rank), log_(log), tell_(std::move(tell)) {
  for (const std::string& label : labels) witnesses_.push_back({label, {}});
}

void Watch::tell(Notice notice) {
  notice.group = health_->group();
  notice.rank = rank_;
  tell_(notice);
}

void Watch::hear(const Notice& notice) {
  if (notice.rank < 0 || std::max(notice.rank, notice.report.waits_for) >= std::ssize(witnesses_))
    return;
  switch (notice.kind) {
    case Notice::Kind::query:
      queries_.push_back({notice.sequence, notice.stamp});
      break;
    case Notice::Kind::census:
      join_census(notice.sequence);
      break;
    case Notice::Kind::report:
      if (notice.report.closed || (census_ && census_->sequence == notice.sequence)) {
        witnesses_[notice.rank].report = notice.report;
      }
      break;
    default:
      failure_is_known_ = true;
      health_->fail({notice.code, notice.message, notice.ranks});
  }
}

void Watch::lose(int rank) {
  if (!has_closed(rank)) lost_.insert(std::upper_bound(lost_.begin(), lost_.end(), rank), rank);
}

void Watch::tick() {
  stalls_ = health_->stalls();
  if (!health_->failed()) {
    for (const Stall& stall : stalls_) examine(stall);
    compare_queries();
    if (census_) conclude();
  }
  announce_failure();
}

void Watch::close() {
  announce_failure();
  report(health_->latest(), true);
}

void Watch::announce_failure() {
  if (!health_->failed() || std::exchange(failure_is_known_, true)) return;
  const Error& error = health_->error();
  // An error that blames nobody is this rank's own, and the others need to know whose.
  const bool own = error.ranks().empty() && error.code() != ErrorCode::timeout;
  tell({.kind = Notice::Kind::failure,
        .code = error.code(),
        .message = own ? fmt::format("rank {} ({}) failed: {}", rank_, witnesses_[rank_].label,
                                     message_of(error))
                       : message_of(error),
        .ranks = own ? std::vector{rank_} : error.ranks()});
}

void Watch::examine(const Stall& stall) {
  if (blame_the_departed(stall)) return;
  const bool closed_early =
      std::any_of(witnesses_.begin(), witnesses_.end(), [&](const Witness& witness) {
        return witness.report && witness.report->closed && witness.report->latest < stall.sequence;
      });
  if (stall.disputed || closed_early || stall.age >= stall.timeout ||
      (stall.age >= kWarnAfter && warned_ != stall.sequence)) {
    return call_census(stall.sequence);
  }
  const auto call = health_->recall(stall.sequence);
  const auto is_ours = [&](const Query& query) { return query.sequence == stall.sequence; };
  if (call && stall.age >= kAskAfter && std::none_of(queries_.begin(), queries_.end(), is_ours)) {
    queries_.push_back({call->sequence, call->stamp});
    tell({.kind = Notice::Kind::query, .sequence = call->sequence, .stamp = call->stamp});
  }
}

bool Watch::blame_the_departed(const Stall& stall) {
  const bool awaits_lost = std::binary_search(lost_.begin(), lost_.end(), stall.peer);
  if (!lost_.empty() && stall.age >= (awaits_lost ? kAskAfter : kBenefitOfDoubt)) {
    const std::string label =
        lost_.size() == 1 ? fmt::format(" ({})", witnesses_[lost_[0]].label) : "";
    health_->fail({ErrorCode::peer_lost,
                   fmt::format("lost {}{}: the process ended, or its connection broke",
                               describe_ranks(lost_), label),
                   lost_});
  } else if (stall.sequence == 0 && stall.peer >= 0 && has_closed(stall.peer) &&
             stall.age >= kBenefitOfDoubt) {
    health_->fail({ErrorCode::mismatch,
                   fmt::format("rank {} ({}) closed the communicator without the send or receive "
                               "that rank {} waits for",
                               stall.peer, witnesses_[stall.peer].label, rank_),
                   {stall.peer}});
  }
  return health_->failed();
}

// A query stays, since it may be about a call that this rank has yet to make.
void Watch::compare_queries() {
  while (queries_.size() > kQueriesKept) queries_.pop_front();
  for (const Query& query : queries_) {
    const auto call = health_->recall(query.sequence);
    if (call && call->stamp != query.stamp) return call_census(query.sequence);
  }
}

void Watch::call_census(uint64_t sequence) {
  if (census_) return;
  tell({.kind = Notice::Kind::census, .sequence = sequence});
  join_census(sequence);
}

// Of two censuses at once, all ranks settle on the one about the earlier call.
void Watch::join_census(uint64_t sequence) {
  if (!census_ || sequence < census_->sequence) {
    census_ = Census{sequence, Clock::now() + kCensusTime};
    for (int rank = 0; rank < std::ssize(witnesses_); ++rank) {
      if (!has_closed(rank)) witnesses_[rank].report.reset();
    }
  }
  stalls_ = health_->stalls();
  report(sequence, false);
}

void Watch::report(uint64_t sequence, bool closed) {
  Report own{health_->latest(), stalls_.empty() ? Report::kNobody : stalls_[0].peer, closed, {}};
  for (uint64_t at = sequence - std::min(sequence, Report::kCalls) + 1; at <= sequence; ++at) {
    if (const auto call = health_->recall(at)) own.calls.push_back(*call);
  }
  if (census_ && census_->sequence == sequence) {
    census_->reported = own.latest;
    witnesses_[rank_].report = own;
  }
  tell({.kind = Notice::Kind::report, .sequence = sequence, .report = own});
}

void Watch::conclude() {
  const uint64_t sequence = census_->sequence;
  if (census_->reported < std::min(health_->latest(), sequence)) report(sequence, false);

  // Who is in the minority is known only once all have made the call.
  const std::optional<Error> disagreement = find_disagreement(witnesses_, sequence);
  const bool complete =
      std::all_of(witnesses_.begin(), witnesses_.end(), [&](const Witness& witness) {
        return witness.report &&
               (!disagreement || witness.report->closed || witness.report->latest >= sequence);
      });
  if (!complete && Clock::now() < census_->end) return;
  census_.reset();
  if (disagreement) return health_->fail(*disagreement);

  for (const Stall& stall : stalls_) {
    if (stall.disputed && stall.age >= kCensusTime)
      health_->fail(unexplained_mismatch(stall.sequence, stall.peer));
    if (stall.age >= stall.timeout) health_->fail(explain_delay(witnesses_, stall));
    if (stall.age >= kWarnAfter && !health_->failed() &&
        std::exchange(warned_, stall.sequence) != stall.sequence) {
      log_(LogLevel::warn, "{}", message_of(explain_delay(witnesses_, stall)));
    }
  }
}

}  // namespace tutti
