#pragma once

namespace tutti::cuda {

// NVTX ranges, which nest. They need no GPU, and cost next to nothing without a profiler.
void push_range(const char* name);
void pop_range();

}  // namespace tutti::cuda
