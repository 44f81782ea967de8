#pragma once

#include "collective/host_comm.h"
#include "cuda/runtime/nvtx.h"

namespace tutti {

// Shows a call, from entry to return, to NVTX and in the trace.
class TraceScope {
 public:
  // `details` is called only for a trace.
  template <class Details>
  TraceScope(const HostComm& host_comm, const char* name, Details details)
      : trace_(host_comm.job()->trace()), health_(*host_comm.health()) {
    if (trace_ != nullptr) trace_->begin(name, health_.group(), details());
    cuda::push_range(name);
  }
  TraceScope(const TraceScope&) = delete;
  TraceScope& operator=(const TraceScope&) = delete;
  ~TraceScope() {
    cuda::pop_range();
    if (trace_ != nullptr) trace_->end(health_.failed() ? &health_.error() : nullptr);
  }

 private:
  Trace* trace_;
  const Health& health_;
};

}  // namespace tutti
