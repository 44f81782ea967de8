#pragma once

// Statistics of a communicator, from `Communicator::counters`.

#include <chrono>
#include <cstdint>
#include <vector>

namespace tutti {

/// What one rank has done on one communicator.
struct Counters {
  /// The number of collectives, sends and receives. One in a CUDA graph counts when it is
  /// captured, and at each replay.
  std::uint64_t calls = 0;
  /// The total size of those calls, counting the larger of each call's input and output.
  std::uint64_t bytes = 0;
  /// For each rank, how long this one has waited for it. The waits of GPUs, sends and receives are
  /// sampled, about 20 times a second.
  std::vector<std::chrono::nanoseconds> waited;
};

}  // namespace tutti
