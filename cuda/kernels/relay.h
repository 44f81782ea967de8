#pragma once

// The kernel of the DynamicRelay. It copies between a rank's buffers and pinned memory, where the
// host has said what the counts are. It waits for nothing.

#include "cuda/kernels/dynamic.h"

namespace tutti::cuda {

struct RelayStep {
  const std::byte* in;
  std::byte* out;
  DynamicArgs dynamic;
  int rank;
  int ranks;

  // All in pinned memory.
  const uint64_t* has_failed;
  const size_t* bounds;  // Where each part of `in` starts, and then of `out`: `ranks + 1` for each.
  // These two have a cell of `chunk_bytes` for each rank.
  std::byte* outgoing;  // Gets chunk `number` of each part of `in`.
  std::byte* incoming;  // Has chunk `number - kLag` of each part of `out`.
  size_t chunk_bytes;

  size_t number;
  // The last step writes the counts. After a failure those are zero, and the output is NaN.
  bool is_last;

  static constexpr size_t kLag = 2;
};

void load_relay_kernel();
void launch_relay_step(const RelayStep& step, unsigned blocks, cudaStream_t stream);

}  // namespace tutti::cuda
