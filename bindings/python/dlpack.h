#pragma once

// The layout of what a DLPack capsule holds. nanobind declares the tensor within it.

#include <cstdint>

#include <nanobind/ndarray.h>

namespace tutti::python::dlpack {

using Tensor = nanobind::dlpack::dltensor;

// In a capsule named "dltensor_versioned". The older kind, "dltensor", begins with its Tensor.
struct VersionedTensor {
  uint32_t major;
  uint32_t minor;
  void* context;
  void (*deleter)(VersionedTensor*);
  uint64_t flags;
  Tensor tensor;
};

inline constexpr uint64_t kReadOnly = 1;
inline constexpr uint64_t kIsCopy = 2;

}  // namespace tutti::python::dlpack
