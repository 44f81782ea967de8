#pragma once

// The modes --describe, --simulate, --start-up, --stages and --failures. Each throws on a failure.

#include "benchmarks/flags.h"

namespace tutti::bench {

void describe();
void simulate(const Flags& flags);
void report_start_up();
void report_stages(const Flags& flags);
void report_failures(const Flags& flags);

}  // namespace tutti::bench
