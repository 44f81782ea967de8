#pragma once

#include <tutti/cuda/check.h>

#include "cuda/kernels/kernels.h"

// Two blocks fit on a multiprocessor, so a kernel that waits never fills one.
#define TUTTI_KERNEL __global__ __launch_bounds__(kThreads, 2)

namespace tutti::cuda {

template <class... Parameters>
void launch(void (*kernel)(Parameters...), unsigned blocks, cudaStream_t stream,
            const Parameters&... arguments) {
  const void* pointers[]{&arguments...};
  TUTTI_CHECK(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), blocks, kThreads,
                               const_cast<void**>(pointers), 0, stream));
  if (detail::waits_for_launches()) TUTTI_CHECK_LAUNCH(stream);
}

template <class... Kernels>
void load(Kernels... kernels) {
  cudaFuncAttributes attributes{};
  for (const void* kernel : {reinterpret_cast<const void*>(kernels)...})
    TUTTI_CHECK(cudaFuncGetAttributes(&attributes, kernel));
}

}  // namespace tutti::cuda
