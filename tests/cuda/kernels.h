#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>

namespace tutti::test {

// Each is a kernel of its own, which CUDA loads at its first launch.
void launch_increment(int* values, size_t count, cudaStream_t stream);
void launch_add(int* totals, const int* terms, size_t count, cudaStream_t stream);
void launch_never_used(int* value, cudaStream_t stream);
void launch_spin(std::chrono::nanoseconds time, cudaStream_t stream);
// Checks the launch as a user would.
void launch_with_bad_grid();
void launch_faulting();
// Whether the current device runs code that was built for Hopper or later.
bool runs_code_for_hopper();

std::shared_ptr<CUgraph_st> capture(cudaStream_t stream, const std::function<void()>& calls);

}  // namespace tutti::test
