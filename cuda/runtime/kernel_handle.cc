#include "cuda/runtime/kernel_handle.h"

#include <array>

#include <tutti/cuda/device.h>

#include "cuda/runtime/driver.h"

namespace tutti::cuda {
namespace {

int attribute_of(int device, cudaDeviceAttr attribute) {
  int value = 0;
  TUTTI_CHECK(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

}  // namespace

cudaFuncAttributes load_kernel(const void* function) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, function);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      status == cudaErrorUnsupportedPtxVersion) {
    cudaGetLastError();
    const int device = current_device();
    const int architecture = 10 * attribute_of(device, cudaDevAttrComputeCapabilityMajor) +
                             attribute_of(device, cudaDevAttrComputeCapabilityMinor);
    fail(ErrorCode::cuda,
         "this build of tutti has no code for GPU {0}, which is sm_{1}: build it with "
         "-DCMAKE_CUDA_ARCHITECTURES={1}{2}",
         device, architecture, architecture < 75 ? " and CUDA 12" : "");
  }
  TUTTI_CHECK_WITH(status, "loading a kernel");
  return attributes;
}

KernelHandle::KernelHandle(const void* function) {
  is_for_hopper_ = load_kernel(function).ptxVersion >= 90;
  TUTTI_CHECK(cudaGetKernel(&kernel_, function));
  for (int device = 0; device < device_count(); ++device)
    is_for_hopper_ &= attribute_of(device, cudaDevAttrComputeCapabilityMajor) >= 9;
}

void KernelHandle::launch(Grid grid, void** arguments, cudaStream_t stream) const {
  std::array<CUlaunchAttribute, 3> attributes{};
  unsigned count = 0;
  if (is_for_hopper_ && grid.may_start_early) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (is_for_hopper_ && grid.writes_remotely) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN;
    attributes[count++].value.memSyncDomain = CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE;
  }
  if (grid.cluster_blocks > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {grid.cluster_blocks, 1, 1};
  }
  const CUlaunchConfig config{grid.blocks, 1, 1,      grid.threads,      1,
                              1,           0, stream, attributes.data(), count};
  TUTTI_CHECK(driver().cuLaunchKernelEx(&config, reinterpret_cast<CUfunction>(kernel_), arguments,
                                        nullptr));
  if (detail::waits_for_launches()) TUTTI_CHECK_LAUNCH(stream);
}

}  // namespace tutti::cuda
