#pragma once

// tutti-info --check: tries every route and every pair of this host's GPUs.

#include <cstddef>

namespace tutti {

// Starts a process for each GPU, and prints their results and a verdict. Large calls have `bytes`.
// Returns whether every result was right. This process must not have used CUDA.
bool check_gpus(size_t bytes);

}  // namespace tutti
