#include "collective/health/status_round.h"

#include "core/wire.h"

namespace tutti {
namespace {

int max_attempts(StatusRound::Purpose purpose) {
  switch (purpose) {
    case StatusRound::Purpose::routine:
      return 1;  // It is repeated anyway while the wait lasts.
    case StatusRound::Purpose::mismatch:
      return 2;  // Further answers only refine who is in the minority.
    default:
      return 3;  // These report silent ranks as stopped, so they try hardest to reach them.
  }
}

}  // namespace

Statement StatusRound::start_attempt(uint64_t group, uint64_t number, int root, Deadline now) {
  if (attempts_++ == 0) {
    first_number_ = number;
    start_ = now;
  }
  key_ = {group, Topic::round, number, is_urgent(purpose_) ? 1U : 0U};
  last_activity_ = now;
  return {key_, {}, encode(request_), root};
}

void StatusRound::handle(const Reports& reports, const Membership& members, Deadline now) {
  if (reports.round.detail != key_.detail || reports.round.number < first_number_) return;
  for (const Reports::Bundle& bundle : reports.bundles) {
    const auto history = bundle.history.empty()
                             ? nullptr
                             : std::make_shared<const History>(decode<History>(bundle.history));
    const uint64_t latest = history ? history->latest : 0;
    RankSet caught_up;
    for (const Report& report : bundle.reports) {
      if (report.rank < 0 || report.rank >= members.job_size() ||
          report.waits_for >= members.job_size() ||
          (history && !members.set().contains(report.rank)))
        continue;
      RankStatus& known = answers_[report.rank];
      // A rank answers again after each call that it makes, and its answers may arrive out of
      // order.
      if (known.history && known.history->latest > latest) continue;
      known = {report, history};
      has_new_answers_ = true;
      if (!answered_.contains(report.rank)) last_activity_ = now;
      answered_.insert(report.rank);
      if (report.waits_for >= 0) awaited_.insert(report.waits_for);
      if (members.set().contains(report.rank))
        (latest < sequence() ? behind_ : caught_up).insert(report.rank);
    }
    behind_ = behind_ - caught_up;
  }
}

RankSet StatusRound::find_missing(const RankSet& members, const RankSet& outer_ranks,
                                  const RankSet& departed) const {
  // Explaining a delay means following a chain of waits, which may lead out of the group.
  const bool follows_waits = purpose_ == Purpose::deadline || purpose_ == Purpose::warning;
  return (follows_waits ? outer_ranks | awaited_ : members) - answered_ - departed;
}

bool StatusRound::has_attempts_left() const { return attempts_ < max_attempts(purpose_); }

}  // namespace tutti
