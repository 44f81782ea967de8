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
  size_t from_bytes = 0;  // Up to the next rule's.
  RouteKind route = RouteKind::automatic;
  Algorithm algorithm = Algorithm::automatic;

  auto subject() const { return std::tie(ranks, hosts, on_device, collective); }
};

struct TuningTable {
  // Throws `invalid_argument`, and names the file as `what` has it.
  static TuningTable read(const std::string& path, const std::string& what);
  // Equal for tables that mean the same.
  std::string to_json() const;

  std::vector<Rule> rules;
};

}  // namespace tutti
