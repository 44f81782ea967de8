#include <tutti/cuda.h>

#include "cuda/kernels/primitives/hardware.cuh"
#include "tests/cuda/kernels.h"

namespace tutti::test {
namespace {

__global__ void spin(uint64_t nanoseconds) {
  for (const uint64_t start = cuda::nanoseconds(); cuda::nanoseconds() - start < nanoseconds;) {
  }
}

__global__ void increment(int* values, size_t count) {
  cuda::for_each_index(count, [=](size_t i) { ++values[i]; });
}

__global__ void add(int* totals, const int* terms, size_t count) {
  cuda::for_each_index(count, [=](size_t i) { totals[i] += static_cast<unsigned>(terms[i]); });
}

__global__ void never_used(int* value) { *value = 42; }

// As <<<>>> does, which the emulator's compiler does not know.
template <auto Kernel, class... Arguments>
void launch_plainly(unsigned blocks, unsigned threads, cudaStream_t stream,
                    Arguments... arguments) {
  static_assert(std::is_same_v<decltype(Kernel), void (*)(Arguments...)>);
  void* pointers[]{&arguments...};
  cudaLaunchKernel(cuda::entry_of<Kernel>(), dim3(blocks), dim3(threads), pointers, 0, stream);
}

}  // namespace

void launch_increment(int* values, size_t count, cudaStream_t stream) {
  launch_plainly<increment>(cuda::blocks_for(count, 128, 7), 128, stream, values, count);
  TUTTI_CHECK_LAUNCH(stream);
}

void launch_add(int* totals, const int* terms, size_t count, cudaStream_t stream) {
  launch_plainly<add>(cuda::blocks_for(count, 128, 7), 128, stream, totals, terms, count);
  TUTTI_CHECK_LAUNCH(stream);
}

void launch_never_used(int* value, cudaStream_t stream) {
  launch_plainly<never_used>(1, 1, stream, value);
  TUTTI_CHECK_LAUNCH(stream);
}

std::shared_ptr<CUgraph_st> capture(cudaStream_t stream, const std::function<void()>& calls) {
  cudaGraph_t graph = nullptr;
  TUTTI_CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  try {
    calls();
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  TUTTI_CHECK(cudaStreamEndCapture(stream, &graph));
  return {graph, cudaGraphDestroy};
}

void launch_spin(std::chrono::nanoseconds time, cudaStream_t stream) {
  launch_plainly<spin>(1, 1, stream, static_cast<uint64_t>(time.count()));
}

void launch_with_bad_grid() {
  launch_plainly<increment>(1, 4096, nullptr, static_cast<int*>(nullptr), size_t{0});
  TUTTI_CHECK_LAUNCH(nullptr);
}

void launch_faulting() { launch_increment(nullptr, 1, nullptr); }

bool runs_code_for_hopper() {
  cudaFuncAttributes attributes{};
  TUTTI_CHECK(cudaFuncGetAttributes(&attributes, cuda::entry_of<spin>()));
  return attributes.ptxVersion >= 90;
}

}  // namespace tutti::test
