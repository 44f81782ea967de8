// Streams, events and kernels belong to one device.

#include <fmt/format.h>

#include "cuda/runtime/driver.h"
#include "tests/cuda/kernels.h"
#include "tests/virtual_gpus/state.h"

namespace tutti::test {
namespace {

std::atomic<bool> lacks_kernel_code{false};
std::atomic<int> faulted_device{-1};

void note_made(const void* handle) {
  const int device = use_current_device();
  virtual_state().is_used[device] = true;
  const std::lock_guard lock(virtual_state().mutex);
  virtual_state().devices[handle] = device;
}

// Virtual GPUs share one real context. There a stream's first kernel may have to wait for other
// streams' kernels, which may be those of other ranks that wait for it.
void set_up_stream(cudaStream_t stream) {
  note_made(stream);
  const cuda::RelaxedCapture relaxed;
  launch_spin({}, stream);
  TUTTI_CHECK(cudaStreamSynchronize(stream));
}

int device_of_handle(const void* handle) {
  const std::lock_guard lock(virtual_state().mutex);
  return virtual_state().devices.at(handle);
}

cudaError_t check_record(cudaEvent_t event, cudaStream_t stream) {
  if (virtual_machine() == nullptr || device_of_handle(event) == device_of_virtual_stream(stream))
    return cudaSuccess;
  return violation(cudaErrorInvalidResourceHandle,
                   fmt::format("an event of device {} on a stream of device {}",
                               device_of_handle(event), device_of_virtual_stream(stream)));
}

cudaError_t check_launch(CUkernel kernel, void** arguments, cudaStream_t stream) {
  const int device = device_of_virtual_stream(stream);
  if (device != use_current_device()) {
    return violation(cudaErrorInvalidResourceHandle,
                     fmt::format("a launch on a stream of device {} while device {} is current",
                                 device, use_current_device()));
  }
  thread_local std::vector<size_t> sizes;
  sizes.clear();
  for (size_t offset = 0, size = 0;
       REAL(cuKernelGetParamInfo)(kernel, sizes.size(), &offset, &size) == CUDA_SUCCESS;)
    sizes.push_back(size);
  for (const void* pointer : find_pointers(sizes, arguments)) {
    if (is_accessible(device, pointer)) continue;
    return violation(cudaErrorIllegalAddress,
                     fmt::format("a kernel on device {} to use memory of device {}", device,
                                 owner_of_virtual_memory(pointer)));
  }
  return cudaSuccess;
}

}  // namespace

void hide_kernel_code() { lacks_kernel_code = true; }
void fault_virtual_gpu(int device) { faulted_device = device; }

// A default stream is that of the current device.
int device_of_virtual_stream(cudaStream_t stream) {
  const bool is_default =
      stream == nullptr || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
  return is_default ? use_current_device() : device_of_handle(stream);
}

WRAP(cudaStreamCreateWithPriority, cudaStream_t* stream, unsigned flags, int priority) {
  const cudaError_t status = __real_cudaStreamCreateWithPriority(stream, flags, priority);
  if (virtual_machine() != nullptr && status == cudaSuccess) set_up_stream(*stream);
  return status;
}

WRAP(cudaEventCreateWithFlags, cudaEvent_t* event, unsigned flags) {
  const cudaError_t status = __real_cudaEventCreateWithFlags(event, flags);
  if (virtual_machine() != nullptr && status == cudaSuccess) note_made(*event);
  return status;
}

WRAP(cudaEventRecord, cudaEvent_t event, cudaStream_t stream) {
  if (const cudaError_t status = check_record(event, stream)) return status;
  return __real_cudaEventRecord(event, stream);
}

WRAP(cudaEventRecordWithFlags, cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  if (const cudaError_t status = check_record(event, stream)) return status;
  return __real_cudaEventRecordWithFlags(event, stream, flags);
}

// These make a context, for a default stream or always.

WRAP(cudaStreamWaitEvent, cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  if (virtual_machine() != nullptr) device_of_virtual_stream(stream);
  return __real_cudaStreamWaitEvent(stream, event, flags);
}

WRAP(cudaStreamSynchronize, cudaStream_t stream) {
  if (virtual_machine() != nullptr) device_of_virtual_stream(stream);
  return __real_cudaStreamSynchronize(stream);
}

WRAP(cudaStreamQuery, cudaStream_t stream) {
  if (virtual_machine() != nullptr && device_of_virtual_stream(stream) == faulted_device)
    return cudaErrorIllegalAddress;
  return __real_cudaStreamQuery(stream);
}

WRAP(cudaFuncGetAttributes, cudaFuncAttributes* attributes, const void* function) {
  if (lacks_kernel_code) return cudaErrorNoKernelImageForDevice;
  if (virtual_machine() != nullptr) use_current_device();
  return __real_cudaFuncGetAttributes(attributes, function);
}

WRAP(cudaLaunchKernel, const void* function, dim3 grid, dim3 block, void** arguments,
     size_t shared_bytes, cudaStream_t stream) {
  cudaKernel_t kernel = nullptr;
  if (virtual_machine() != nullptr && cudaGetKernel(&kernel, function) == cudaSuccess) {
    if (const cudaError_t status = check_launch(kernel, arguments, stream)) return status;
  }
  return __real_cudaLaunchKernel(function, grid, block, arguments, shared_bytes, stream);
}

WRAP_DRIVER(cuLaunchKernelEx, const CUlaunchConfig* config, CUfunction kernel, void** arguments,
            void** extra) {
  if (check_launch(reinterpret_cast<CUkernel>(kernel), arguments, config->hStream) != cudaSuccess)
    return CUDA_ERROR_INVALID_HANDLE;
  return REAL(cuLaunchKernelEx)(config, kernel, arguments, extra);
}

}  // namespace tutti::test
