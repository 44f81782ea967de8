#include "collective/tuning_rules.h"

#include <algorithm>

namespace tutti {

TuningRules::TuningRules(const Settings& settings, int ranks, int hosts) {
  if (!settings.table) return;
  for (const Rule& rule : settings.table->rules) {
    if (rule.ranks != ranks || rule.hosts != hosts) continue;
    const bool overruled =
        rule.route != RouteKind::automatic && rule.route != settings.route &&
        (settings.route != RouteKind::automatic ||
         (rule.route == RouteKind::nccl && (settings.reproducible || settings.tls)));
    entries_.push_back(
        {collective_named(rule.collective), rule.on_device, rule.from_bytes,
         overruled || settings.route != RouteKind::automatic ? RouteKind::automatic : rule.route,
         overruled || settings.algorithm != Algorithm::automatic ? settings.algorithm
                                                                 : rule.algorithm});
  }
}

bool TuningRules::names(RouteKind route) const {
  return std::any_of(entries_.begin(), entries_.end(),
                     [&](const Entry& entry) { return entry.route == route; });
}

void TuningRules::apply(const Call& call, Plan& plan) const {
  // Only this rank knows the sizes of an alltoallv, and tables are measured on ordinary memory.
  if (plan.is_alltoallv() || plan.is_zero_copy()) return;
  for (const Entry& entry : entries_) {
    if (entry.collective != call.collective || entry.on_device != call.on_device ||
        entry.from_bytes > plan.bytes)
      continue;
    plan.whole.route = entry.route;
    plan.algorithm = entry.algorithm;
  }
}

}  // namespace tutti
