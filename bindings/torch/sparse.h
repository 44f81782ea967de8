#pragma once

#include <ATen/ATen.h>
#include <tutti/tutti.h>

namespace tutti::pytorch {

// Replaces a sparse COO tensor with the coalesced sum of all ranks' tensors. Each rank gathers all
// entries, so it sends its own to every other rank. It runs on the host, and blocks.
void sum_sparse(Communicator& comm, const at::Tensor& tensor, std::chrono::milliseconds timeout);

}  // namespace tutti::pytorch
