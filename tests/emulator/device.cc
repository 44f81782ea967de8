// The one emulated GPU: its properties, its context, and errors.

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <utility>

#include "tests/emulator/streams.h"

namespace tutti::emulator {
namespace {

// NOLINTBEGIN(cppcoreguidelines-avoid-non-const-global-variables)
std::atomic<bool> has_context{false};
thread_local bool is_current = false;
thread_local cudaError_t last_error = cudaSuccess;
// NOLINTEND(cppcoreguidelines-avoid-non-const-global-variables)

const char* describe_error(int status) {
  thread_local std::string text;
  text = "error " + std::to_string(status) + " of the emulated GPU";
  return status == CUDA_ERROR_INVALID_VALUE ? "CUDA_ERROR_INVALID_VALUE" : text.c_str();
}

}  // namespace

void use_context() { has_context = is_current = true; }
cudaError_t refuse(cudaError_t status) { return last_error = status; }

}  // namespace tutti::emulator

using namespace tutti::emulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char* cudaGetErrorName(cudaError_t status) { return describe_error(status); }
const char* cudaGetErrorString(cudaError_t /*status*/) { return "see driver_types.h"; }

CUresult cuGetErrorName(CUresult status, const char** name) {
  *name = describe_error(status);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult /*status*/, const char** text) {
  *text = "see cuda.h";
  return CUDA_SUCCESS;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");  // NOLINT(concurrency-mt-unsafe)
  *count = visible == nullptr || visible[0] == '0' ? 1 : 0;
  return *count > 0 ? cudaSuccess : refuse(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  use_context();
  return device == 0 ? cudaSuccess : refuse(cudaErrorInvalidDevice);
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  if (context == nullptr) return CUDA_ERROR_INVALID_VALUE;
  *context = is_current ? reinterpret_cast<CUcontext>(&has_context) : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  is_current = context != nullptr;
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream /*stream*/, CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&has_context);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = 0;
  return is_current ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice /*device*/, unsigned* /*flags*/, int* active) {
  *active = has_context ? 1 : 0;
  return CUDA_SUCCESS;
}

// Few multiprocessors, since each block takes a thread of the host.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount:
      *value = 6;
      return cudaSuccess;
    case cudaDevAttrComputeCapabilityMajor:
      *value = 9;
      return cudaSuccess;
    case cudaDevAttrComputeCapabilityMinor:
    case cudaDevAttrComputeMode:
      *value = 0;
      return cudaSuccess;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      *value = 48 * 1024;
      return cudaSuccess;
    default:
      return refuse(cudaErrorInvalidValue);
  }
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*function*/) {
  use_context();
  *attributes = {};
  attributes->ptxVersion = 90;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int /*device*/) {
  (void)std::snprintf(text, length, "0000:FE:00.0");
  return cudaSuccess;
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice /*device*/) {
  *uuid = {"an emulated GPU"};
  return CUDA_SUCCESS;
}

cudaError_t cudaDeviceCanAccessPeer(int* /*possible*/, int /*device*/, int /*peer*/) {
  return refuse(cudaErrorInvalidDevice);
}

cudaError_t cudaDeviceEnablePeerAccess(int /*peer*/, unsigned /*flags*/) {
  return refuse(cudaErrorInvalidDevice);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
