#pragma once

#include <tutti/cuda/check.h>

#include "cuda/kernels/context.h"
#include "cuda/kernels/primitives/hardware.cuh"
#include "cuda/runtime/kernel_handle.h"

// Limits a kernel's registers so that two blocks fit on a multiprocessor. A block that spins then
// leaves room for another kernel's.
#define TUTTI_KERNEL __global__ __launch_bounds__(kThreads, 2)

namespace tutti::cuda {

// Programmatic dependent launch (PDL): from Hopper on, a kernel may start before the previous
// kernel in its stream has ended. This waits until that kernel has ended and its writes are
// visible, so every kernel calls it before it touches global memory.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// Lets the stream's next kernel start, once every block has called this or ended. A kernel that
// waits for other ranks must not call it before their blocks are running: where ranks share a GPU,
// the next kernel could take the multiprocessors that those blocks need.
__device__ __forceinline__ void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

template <auto Kernel, class... Arguments>
void launch(Grid grid, cudaStream_t stream, const Arguments&... arguments) {
  static_assert(std::is_same_v<decltype(Kernel), void (*)(Arguments...)>);
  static const KernelHandle kernel(entry_of<Kernel>());
  const void* pointers[]{&arguments...};
  kernel.launch(grid, const_cast<void**>(pointers), stream);
}

// On the current device. context.h says why that must happen early.
template <auto... Kernels>
void load() {
  (load_kernel(entry_of<Kernels>()), ...);
}

}  // namespace tutti::cuda
