// Stands in for the driver R470, which is too old for any CUDA that builds tutti.

#include <cuda.h>

extern "C" {

CUresult cuInit(unsigned /*flags*/) { return CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int* version) {
  *version = 11040;
  return CUDA_SUCCESS;
}

// The first 64 KiB, where Linux maps nothing, count as memory that the program's own, older runtime
// has allocated on GPU 0.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr pointer) {
  for (unsigned i = 0; i < count; ++i) {
    if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE && pointer < 65536)
      *static_cast<unsigned*>(values[i]) = CU_MEMORYTYPE_DEVICE;
  }
  return CUDA_SUCCESS;
}
}
