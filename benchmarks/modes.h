#pragma once

// What tutti-bench can do instead of timing calls. All throw on a failure.

#include "benchmarks/flags.h"

namespace tutti::bench {

void describe();
void simulate(const Flags& flags);
void report_start_up();
void report_failures(const Flags& flags);

}  // namespace tutti::bench
