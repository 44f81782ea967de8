#include "collective/health/job_view.h"

namespace tutti {

void JobView::handle(const Statement& statement) {
  const RankSet others = statement.ranks - RankSet{rank};
  switch (statement.key.topic) {
    case Topic::unreachable:
      // When two hosts report each other as unreachable, the first report wins. A report that names
      // this rank is ignored, since from here it is the reporter that was cut off.
      if (statement.key.number >= layout->hosts.size() || statement.ranks.contains(rank) ||
          unreachable.contains(static_cast<int>(statement.key.number)))
        return;
      unreachable |= others - dead;
      break;
    case Topic::proven_dead:
      proven_dead |= others;
      dead |= others;
      break;
    case Topic::culprit:
      culprits |= others;
      dead |= others;
      break;
    default:
      dead |= others;
  }
  lost |= others;
  if (!statement.payload.empty()) causes[statement.key] = {others, statement.payload};
}

std::string JobView::cause_of_loss(int other) const {
  for (const auto& [key, cause] : causes) {
    if (cause.first.contains(other)) return cause.second;
  }
  return "its process ended";
}

}  // namespace tutti
