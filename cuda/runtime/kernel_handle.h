#pragma once

#include <cuda_runtime_api.h>

namespace tutti::cuda {

struct Grid {
  unsigned blocks;
  // Allows programmatic dependent launch. Blocks that start early go wherever the previous kernel
  // has left room, so some multiprocessors get several and others none. A long kernel loses more by
  // that imbalance than it gains by the early start.
  bool may_start_early = true;
};

// A kernel, looked up once for all devices. Launch overhead dominates small calls, and launching by
// handle skips the runtime's lookup.
class KernelHandle {
 public:
  explicit KernelHandle(const void* function);
  void launch(Grid grid, unsigned threads, void** arguments, cudaStream_t stream) const;

 private:
  cudaKernel_t kernel_ = nullptr;
  bool starts_early_ = false;  // See pdl_wait.
};

}  // namespace tutti::cuda
