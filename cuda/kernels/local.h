#pragma once

// Kernels on one rank's own buffers. They wait for no other rank.

#include "core/arithmetic.h"
#include "cuda/kernels/context.h"

namespace tutti::cuda {

// Reduces `buffers[0, sources)`, and stores the result in `sinks` buffers from `first_sink` on.
struct LocalReduceArgs {
  static constexpr int kMaxBuffers = 64;
  static constexpr int kGridStates = 256;

  std::byte* buffers[kMaxBuffers];
  int sources;
  int first_sink, sinks;
  size_t bytes;
  Reduction reduction;
  double factor;  // Scales a lone source. Must be 1 if there are several.
  // The index of a GridState that no other running kernel uses (see GridStateLease), or -1.
  // Without one, the fields below are ignored.
  int grid_state = -1;
  bool is_long = false;  // These three are as in CollArgs.
  uint64_t completion_id = 0;
  Status* status = nullptr;
};

// Copies small buffers into one, or with `unpack` back, so that one collective serves them all.
struct PackArgs {
  std::byte* buffers[kMaxBatchBuffers];
  uint32_t offsets[kMaxBatchBuffers];  // In `packed`.
  uint32_t sizes[kMaxBatchBuffers];
  int count;
  std::byte* packed;
  bool unpack;
};

void load_local_kernels();
void launch_local_reduce(const LocalReduceArgs& args, unsigned blocks, cudaStream_t stream);
void launch_pack(const PackArgs& pack, unsigned blocks, cudaStream_t stream);

}  // namespace tutti::cuda
