#pragma once

#include "benchmarks/flags.h"

namespace tutti::bench {

// One rank's whole run. Returns whether every result was right.
bool run_rank(const Flags& flags, Communicator& comm);

}  // namespace tutti::bench
