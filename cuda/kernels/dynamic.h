#pragma once

// The kernel of `alltoallv` and `alltoallv_dynamic` on the `peer` and `pinned` routes.

#include "cuda/kernels/coll_args.h"

namespace tutti::cuda {

// What a call has beside its CollArgs.
struct DynamicArgs {
  const int64_t* in_counts;
  int64_t* out_counts;
  size_t in_bytes;  // The capacities.
  size_t out_bytes;
  size_t element;  // The bytes of what the counts count.
  // An alltoallv has no `in_counts` or `out_counts`. Its host knows what it sends and expects.
  int64_t sent[kMaxLocalRanks];
  int64_t expected[kMaxLocalRanks];
};

void load_dynamic_kernel();
// No host knows how much the other ranks send, so all launch `peers.blocks` blocks.
void launch_dynamic(const CollArgs& args, const Peers& peers, const DynamicArgs& dynamic,
                    cudaStream_t stream);

}  // namespace tutti::cuda
