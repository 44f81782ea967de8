#include <tutti/cuda.h>

#include "tests/cuda/kernels.h"

namespace tutti::test {
namespace {

__global__ void spin(uint64_t nanoseconds) {
  uint64_t start = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  for (uint64_t now = start; now - start < nanoseconds;)
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
}

__global__ void increment(int* values, size_t count) {
  cuda::for_each_index(count, [=](size_t i) { ++values[i]; });
}

__global__ void never_used(int* value) { *value = 42; }

}  // namespace

void launch_increment(int* values, size_t count, cudaStream_t stream) {
  increment<<<cuda::blocks_for(count, 128, 7), 128, 0, stream>>>(values, count);
  TUTTI_CHECK_LAUNCH(stream);
}

void launch_never_used(int* value, cudaStream_t stream) {
  never_used<<<1, 1, 0, stream>>>(value);
  TUTTI_CHECK_LAUNCH(stream);
}

std::shared_ptr<CUgraph_st> capture(cudaStream_t stream, const std::function<void()>& calls) {
  cudaGraph_t graph = nullptr;
  TUTTI_CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  calls();
  TUTTI_CHECK(cudaStreamEndCapture(stream, &graph));
  return {graph, cudaGraphDestroy};
}

void launch_spin(std::chrono::nanoseconds time, cudaStream_t stream) {
  spin<<<1, 1, 0, stream>>>(time.count());
}

void launch_with_bad_grid() {
  increment<<<1, 4096>>>(nullptr, 0);
  TUTTI_CHECK_LAUNCH(nullptr);
}

void launch_faulting() { launch_increment(nullptr, 1, nullptr); }

}  // namespace tutti::test
