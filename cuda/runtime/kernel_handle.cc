#include "cuda/runtime/kernel_handle.h"

#include <tutti/cuda/device.h>

#include "cuda/runtime/driver.h"

namespace tutti::cuda {

KernelHandle::KernelHandle(const void* function) {
  TUTTI_CHECK(cudaGetKernel(&kernel_, function));
  cudaFuncAttributes attributes{};
  TUTTI_CHECK(cudaFuncGetAttributes(&attributes, function));
  starts_early_ = attributes.ptxVersion >= 90;
  for (int device = 0; device < device_count(); ++device) {
    int generation = 0;
    TUTTI_CHECK(cudaDeviceGetAttribute(&generation, cudaDevAttrComputeCapabilityMajor, device));
    starts_early_ &= generation >= 9;
  }
}

void KernelHandle::launch(Grid grid, unsigned threads, void** arguments,
                          cudaStream_t stream) const {
  CUlaunchAttribute early{};
  early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  early.value.programmaticStreamSerializationAllowed = 1;
  const unsigned attributes = starts_early_ && grid.may_start_early ? 1 : 0;
  const CUlaunchConfig config{grid.blocks, 1, 1, threads, 1, 1, 0, stream, &early, attributes};
  TUTTI_CHECK(driver().cuLaunchKernelEx(&config, reinterpret_cast<CUfunction>(kernel_), arguments,
                                        nullptr));
  if (detail::waits_for_launches()) TUTTI_CHECK_LAUNCH(stream);
}

}  // namespace tutti::cuda
