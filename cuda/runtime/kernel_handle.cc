#include "cuda/runtime/kernel_handle.h"

#include "cuda/runtime/driver.h"

namespace tutti::cuda {

KernelHandle::KernelHandle(const void* function) { TUTTI_CHECK(cudaGetKernel(&kernel_, function)); }

void KernelHandle::launch(unsigned blocks, unsigned threads, void** arguments,
                          cudaStream_t stream) const {
  TUTTI_CHECK(driver().cuLaunchKernel(reinterpret_cast<CUfunction>(kernel_), blocks, 1, 1, threads,
                                      1, 1, 0, stream, arguments, nullptr));
  if (detail::waits_for_launches()) TUTTI_CHECK_LAUNCH(stream);
}

}  // namespace tutti::cuda
