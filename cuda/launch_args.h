#pragma once

// Turns a Call and a Plan into what the kernels take.

#include "cuda/device_queue.h"
#include "cuda/kernels/coll_args.h"

namespace tutti::cuda {

// Whether a kernel on so many bytes is bound by memory bandwidth, and not by its launch.
bool is_long(size_t bytes);

KernelContext make_context(const Call& call, const StreamOp& stream_op);
CollArgs make_coll_args(const Call& call, const Plan& plan, const StreamOp& stream_op);
PeerPtrs peer_ptrs_of(const Plan& plan);

// `wanted` blocks for each multiprocessor of `device`, within the user's cap.
unsigned max_blocks_for(int device, const Settings& settings, double wanted);

// Copies `bytes`, multiplied by `factor` and divided by the divisor of an average.
void queue_adjusted_copy(std::byte* to, const std::byte* from, size_t bytes,
                         const Reduction& reduction, double factor, unsigned blocks,
                         cudaStream_t stream);

// The last step of an `allreduce_rms_norm` whose allreduce has been queued.
void queue_local_norm(const Call& call, const Plan& plan, const StreamOp& stream_op);

}  // namespace tutti::cuda
