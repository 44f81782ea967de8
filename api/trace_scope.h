#pragma once

#include "cuda/engine.h"

namespace tutti {

// Shows a call, from entry to return, to NVTX and in the trace.
class Span {
 public:
  // `details` is called only for a trace.
  template <class Details>
  Span(const Group& group, const char* name, Details details)
      : trace_(group.job()->trace()), health_(*group.health()) {
    if (trace_ != nullptr) trace_->begin(name, health_.group(), details());
    cuda::push_range(name);
  }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() {
    cuda::pop_range();
    if (trace_ != nullptr) trace_->end(health_.failed() ? &health_.error() : nullptr);
  }

 private:
  Trace* trace_;
  const Health& health_;
};

}  // namespace tutti
