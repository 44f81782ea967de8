#pragma once

// What tutti-bench can do instead of timing calls. Both throw on a failure.

#include "benchmarks/flags.h"

namespace tutti::bench {

void simulate(const Flags& flags);
void report_start_up();

}  // namespace tutti::bench
