#pragma once

#include <cuda_runtime_api.h>

#include "cuda/limits.h"

namespace tutti::cuda {

struct Grid {
  unsigned blocks;
  // Allows programmatic dependent launch. Blocks that start early go wherever the previous kernel
  // has left room, so some multiprocessors get several and others none. A long kernel loses more by
  // that imbalance than it gains by the early start.
  bool may_start_early = true;
  // Puts the kernel in the remote memory synchronization domain. The fences of the program's own
  // kernels then need not wait for its stores to other GPUs.
  bool writes_remotely = false;
  unsigned threads = kThreads;
  unsigned cluster_blocks = 1;
};

// Makes CUDA load a kernel on the current device. If this build has no code for that GPU, the error
// says how to build for it.
cudaFuncAttributes load_kernel(const void* function);

// A kernel, looked up once for all devices. Launch overhead dominates small calls, and launching by
// handle skips the runtime's lookup.
class KernelHandle {
 public:
  explicit KernelHandle(const void* function);
  void launch(Grid grid, void** arguments, cudaStream_t stream) const;
  // Whether its code and all GPUs are from sm_90 on.
  bool is_for_hopper() const { return is_for_hopper_; }

 private:
  cudaKernel_t kernel_ = nullptr;
  bool is_for_hopper_ = false;
};

}  // namespace tutti::cuda
