#pragma once

// Tells host memory from device memory. This header needs none of CUDA's.

#include <tutti/memory.h>
#include <tutti/options.h>

#include "collective/shape.h"

namespace tutti::cuda {

// Where `pointer` points, for a call on `stream`. Costs next to nothing in a process that does not
// use CUDA.
Location locate(const void* pointer, StreamView stream = {});

// The same for a call's many buffers, which often share an allocation and so one answer.
class Locator {
 public:
  explicit Locator(StreamView stream) : stream_(stream) {}

  Location operator()(const void* pointer) {
    if (reinterpret_cast<uintptr_t>(pointer) - known_.begin >= known_.size)
      last_ = locate_allocation(pointer, stream_, known_);
    return last_;
  }

 private:
  static Location locate_allocation(const void* pointer, StreamView stream, Range& extent);

  StreamView stream_;
  Range known_;
  Location last_ = Location::host();
};

}  // namespace tutti::cuda
