#pragma once

// Which kernel a call takes on the `peer` and `pinned` routes. A pure function, with no need of
// CUDA. docs/algorithms.md has each kernel's bytes and round trips.

#include <optional>

#include "collective/plan.h"
#include "core/thresholds.h"

namespace tutti::cuda {

enum class PeerKernel : uint8_t { ll_sum, ll, simple, zero_copy };
enum class NormKernel : uint8_t { ll, one_step, simple };

// How the route's scratch memory is laid out. It is the same on all ranks.
struct PeerLayout {
  unsigned blocks;           // The most that a kernel may have.
  size_t simple_slot_bytes;  // What one block sends to one rank in a step of the Simple kernel.
  bool over_pcie = false;
  bool in_host_memory = false;
  bool has_ll_norm = false;
};

template <class Kernel>
struct ChoiceOf {
  Kernel kernel;
  Algorithm algorithm;  // One shot or two, or `automatic` for a kernel that has no such choice.
  unsigned blocks;
  const char* name;
  size_t step_bytes;  // For Simple: how much of its slot a step fills.
};
using KernelChoice = ChoiceOf<PeerKernel>;
using NormKernelChoice = ChoiceOf<NormKernel>;

// The result is the same on all ranks. `forced` is the user's algorithm.
KernelChoice choose_kernel(const Plan& plan, Algorithm forced, const PeerLayout& layout,
                           const Thresholds& limits);

// For an `allreduce_rms_norm` of `rows`: the kernel that does both. Nothing if an allreduce and a
// norm kernel of its own are faster.
std::optional<NormKernelChoice> choose_norm_kernel(const Plan& plan, size_t rows, Algorithm forced,
                                                   const PeerLayout& layout,
                                                   const Thresholds& limits);

// For a compressed call. `step_bytes` are plain ones.
KernelChoice choose_compressed_kernel(const Plan& plan, const PeerLayout& layout,
                                      const Thresholds& limits);

// For an allreduce of each of `buffers`: the Simple kernel on them all, unless packing is faster.
std::optional<KernelChoice> choose_batch_kernel(const Plan& plan,
                                                std::span<const BufferRef> buffers,
                                                Algorithm forced, const PeerLayout& layout,
                                                const Thresholds& limits);

}  // namespace tutti::cuda
