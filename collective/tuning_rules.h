#pragma once

#include "collective/plan.h"
#include "core/tuning_table.h"

namespace tutti {

// The rules of the tuning table that concern one communicator, without what the settings overrule.
class TuningRules {
 public:
  TuningRules(const Settings& settings, int ranks, int hosts);

  bool empty() const { return entries_.empty(); }
  bool names(RouteKind route) const;
  // Sets the plan's route and algorithm. All ranks of a call make the same choice.
  void apply(const Call& call, Plan& plan) const;

 private:
  struct Entry {
    Collective collective;
    bool on_device;
    size_t from_bytes;
    RouteKind route;
    Algorithm algorithm;
  };
  std::vector<Entry> entries_;  // For each collective, in ascending order of `from_bytes`.
};

}  // namespace tutti
