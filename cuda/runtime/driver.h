#pragma once

#include <tutti/cuda/check.h>

#include "core/shared_library.h"

namespace tutti::cuda {

// Throws `unsupported`, with both versions, if there is a driver and it is too old for this build.
void refuse_old_driver();

// An old driver also lacks some functions, which would make a less helpful error.
inline SharedLibrary load_driver() {
  refuse_old_driver();
  return {"libcuda.so.1", "using a GPU"};
}

// The driver functions that the runtime API lacks, or that are faster than their runtime versions.
struct Driver {
  SharedLibrary library = load_driver();
  TUTTI_IMPORT(cuCtxGetCurrent);
  TUTTI_IMPORT(cuCtxGetDevice);
  TUTTI_IMPORT(cuCtxSetCurrent);
  TUTTI_IMPORT(cuDeviceGetUuid_v2);
  TUTTI_IMPORT(cuGetErrorName);
  TUTTI_IMPORT(cuGetErrorString);
  TUTTI_IMPORT(cuLaunchKernelEx);
  TUTTI_IMPORT(cuMemAddressFree);
  TUTTI_IMPORT(cuMemAddressReserve);
  TUTTI_IMPORT(cuMemCreate);
  TUTTI_IMPORT(cuMemExportToShareableHandle);
  TUTTI_IMPORT(cuMemGetAddressRange);
  TUTTI_IMPORT(cuMemGetAllocationGranularity);
  TUTTI_IMPORT(cuMemImportFromShareableHandle);
  TUTTI_IMPORT(cuMemMap);
  TUTTI_IMPORT(cuMemRelease);
  TUTTI_IMPORT(cuMemSetAccess);
  TUTTI_IMPORT(cuMemUnmap);
  TUTTI_IMPORT(cuPointerGetAttributes);
  TUTTI_IMPORT(cuStreamBatchMemOp);
  TUTTI_IMPORT(cuStreamGetCtx);
};

// Whether the process has loaded the driver. If not, no pointer is a device pointer, and a
// host-only program must not pay for loading the driver.
bool driver_is_loaded();

// Loads the driver.
inline const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

inline CUdeviceptr address_of(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

// Throws `invalid_argument` unless `device` is one of this process's.
void require_device(int device);
// Throws `invalid_argument`, with the requested, free and total bytes.
[[noreturn]] void throw_out_of_memory(size_t bytes, int device);
CUuuid uuid_bytes(int device);
// For a default stream, the current device. Makes no context.
int device_of_stream(cudaStream_t stream);

// Lets this thread allocate, free and query while another captures a graph.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// For destructors: runs `undo` with `device` current, or else the runtime would make a context on
// device 0. Errors are ignored, since a destructor cannot report them.
void clean_up_on(int device, void (*undo)(void*), void* handle) noexcept;

}  // namespace tutti::cuda
