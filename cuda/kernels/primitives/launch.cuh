#pragma once

#include <tutti/cuda/check.h>

#include "cuda/kernels/context.h"
#include "cuda/runtime/kernel_handle.h"

// Two blocks fit on a multiprocessor, so a kernel that waits never fills one.
#define TUTTI_KERNEL __global__ __launch_bounds__(kThreads, 2)

namespace tutti::cuda {

// From Hopper on, a launch overlaps the end of the kernel before it. So every kernel begins with
// this.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// Not before the other ranks' blocks are running: on a shared GPU, the next kernel could take their
// places.
__device__ __forceinline__ void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

template <auto Kernel, class... Arguments>
void launch(Grid grid, cudaStream_t stream, const Arguments&... arguments) {
  static_assert(std::is_same_v<decltype(Kernel), void (*)(Arguments...)>);
  static const KernelHandle kernel(reinterpret_cast<const void*>(Kernel));
  const void* pointers[]{&arguments...};
  kernel.launch(grid, kThreads, const_cast<void**>(pointers), stream);
}

template <class... Kernels>
void load(Kernels... kernels) {
  cudaFuncAttributes attributes{};
  for (const void* kernel : {reinterpret_cast<const void*>(kernels)...})
    TUTTI_CHECK(cudaFuncGetAttributes(&attributes, kernel));
}

}  // namespace tutti::cuda
