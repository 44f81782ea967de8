#pragma once

#include <cuda_runtime_api.h>

namespace tutti::cuda {

// A kernel, looked up once for all devices. Small calls are bound by their launch, and this spares
// them the runtime's lookup.
class KernelHandle {
 public:
  explicit KernelHandle(const void* function);
  void launch(unsigned blocks, unsigned threads, void** arguments, cudaStream_t stream) const;

 private:
  cudaKernel_t kernel_ = nullptr;
  bool starts_early_ = false;  // See await_previous_kernel.
};

}  // namespace tutti::cuda
