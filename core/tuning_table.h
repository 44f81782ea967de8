#pragma once

// The file that `tutti-bench --tune` writes, and TUTTI_TUNING names. docs/settings.md has its
// format.

#include "core/settings.h"

namespace tutti {

inline constexpr std::array kTunableCollectives{"allreduce", "broadcast",      "reduce",
                                                "allgather", "reduce_scatter", "gather",
                                                "scatter",   "alltoall"};

struct Rule {
  int ranks = 0;
  int hosts = 0;
  bool on_device = false;
  std::string collective;
  size_t from_bytes = 0;  // The rule applies up to the next rule's `from_bytes`.
  RouteKind route = RouteKind::automatic;
  Algorithm algorithm = Algorithm::automatic;

  auto subject() const { return std::tie(ranks, hosts, on_device, collective); }
};

struct TuningTable {
  // Throws `invalid_argument`, in which `what` names the setting that gave the path.
  static TuningTable read(const std::string& path, const std::string& what);
  // Canonical: tables with the same rules give the same text.
  std::string to_json() const;

  std::vector<Rule> rules;
};

}  // namespace tutti
