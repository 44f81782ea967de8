#pragma once

// The kernel for collectives on registered memory on the `peer` route. Ranks read and write each
// other's buffers directly; zero_copy.cu has the protocol.

#include "cuda/kernels/coll_args.h"

namespace tutti::cuda {

void load_zero_copy_kernel();
// All ranks must pass the same `blocks`. ReduceCopy explains `tile_counter`, which may be null.
void launch_zero_copy(const CollArgs& args, const Peers& peers, const PeerPtrs& peer_ptrs,
                      uint32_t* tile_counter, unsigned blocks, cudaStream_t stream);

}  // namespace tutti::cuda
