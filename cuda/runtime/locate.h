#pragma once

// Tells host memory from device memory. This header needs none of CUDA's.

#include <tutti/memory.h>
#include <tutti/options.h>

#include "collective/shape.h"

namespace tutti::cuda {

// Where `pointer` points, for a call on `stream`. Costs next to nothing in a process that does not
// use CUDA.
Location locate(const void* pointer, StreamView stream = {});

// The same for several buffers of one call. Without a driver, one answer holds for all.
class Locator {
 public:
  // With `shares_answers`, so does that for an allocation. Asking for its extent pays only where
  // there are many buffers.
  explicit Locator(StreamView stream, bool shares_answers = false)
      : stream_(stream), shares_answers_(shares_answers) {}

  Location operator()(const void* pointer) {
    if (reinterpret_cast<uintptr_t>(pointer) - known_.begin >= known_.size)
      last_ = ask(pointer, shares_answers_);
    return last_;
  }

 private:
  Location ask(const void* pointer, bool with_extent);

  StreamView stream_;
  bool shares_answers_;
  Range known_;  // The addresses for which `last_` holds.
  Location last_ = Location::host();
};

}  // namespace tutti::cuda
