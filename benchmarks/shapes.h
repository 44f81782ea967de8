#pragma once

#include <algorithm>

#include "benchmarks/flags.h"
#include "collective/call.h"
#include "core/tuning_table.h"

namespace tutti::bench {

// Which ranks send and which receive in a collective. Returns nullopt for the calls that have no
// choice of algorithm of their own, and so cannot be tuned or simulated.
inline std::optional<CollShape> tunable_shape(Kind kind) {
  const std::string_view collective = name(kind);
  if (std::count(kTunableCollectives.begin(), kTunableCollectives.end(), collective) == 0)
    return std::nullopt;
  return shape_of(collective_named(collective));
}

}  // namespace tutti::bench
