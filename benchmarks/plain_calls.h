#pragma once

#include "benchmarks/workspace.h"

namespace tutti::bench {

// Runs every case with a library's ordinary calls, as a program does that has nothing else:
//   allreduce_rms_norm  an allreduce, and then tutti's norm of one rank's rows;
//   alltoallv_dynamic   an alltoall of the counts, a read of them by the host, and an alltoallv,
//                       which no graph can hold;
//   --compression       the exact call.
std::unique_ptr<Backend> with_plain_calls(std::unique_ptr<Backend> library, Machine& machine,
                                          const Flags& flags);

}  // namespace tutti::bench
