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

void KernelHandle::launch(unsigned blocks, unsigned threads, void** arguments,
                          cudaStream_t stream) const {
  CUlaunchAttribute early{};
  early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  early.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{blocks, 1, 1,      threads, 1,
                              1,      0, stream, &early,  starts_early_ ? 1U : 0U};
  TUTTI_CHECK(driver().cuLaunchKernelEx(&config, reinterpret_cast<CUfunction>(kernel_), arguments,
                                        nullptr));
  if (detail::waits_for_launches()) TUTTI_CHECK_LAUNCH(stream);
}

}  // namespace tutti::cuda
