#pragma once

#include <cuda_runtime_api.h>

namespace tutti::cuda {

struct Grid {
  unsigned blocks;
  // Early blocks go where the last kernel has left room, and so some share a multiprocessor while
  // others have none. That costs a long kernel more than it saves.
  bool may_start_early = true;
};

// A kernel, looked up once for all devices. Small calls are bound by their launch, and this spares
// them the runtime's lookup.
class KernelHandle {
 public:
  explicit KernelHandle(const void* function);
  void launch(Grid grid, unsigned threads, void** arguments, cudaStream_t stream) const;

 private:
  cudaKernel_t kernel_ = nullptr;
  bool starts_early_ = false;  // See pdl_wait.
};

}  // namespace tutti::cuda
