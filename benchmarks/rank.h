#pragma once

#include "benchmarks/flags.h"

namespace tutti::bench {

// One rank's whole run, without and with --tune. Both return whether all results were correct.
bool run_rank(const Flags& flags, Communicator& comm);
bool tune(const Flags& flags, Communicator& comm);

}  // namespace tutti::bench
