#pragma once

#include "collective/plan.h"
#include "core/rms_norm.h"

namespace tutti {

// The Plan of an `allreduce_rms_norm` is that of its allreduce, and lists the residual and the
// weight in `whole.buffers`. A lone rank needs no allreduce, since its input is the sum.
inline NormArgs norm_args_of(const Call& call, const Plan& plan) {
  const size_t row_length = call.counts;
  return {call.type,
          call.count / row_length,
          row_length,
          call.epsilon,
          plan.ranks > 1 ? plan.out : plan.in,
          plan.whole.buffers[0].data,
          plan.whole.buffers[1].data,
          plan.out};
}

// `allreduce_rms_norm` on host memory: an allreduce into the output, and then the norm there.
class NormRoute final : public HostRoute {
 public:
  explicit NormRoute(HostRoute& ranks) : ranks_(ranks) {}

  void run(const Call& call, const Plan& plan) override {
    if (plan.ranks > 1) ranks_.run(call, plan.step_on(plan, plan.in, plan.out));
    add_and_normalize(norm_args_of(call, plan));
  }

 private:
  HostRoute& ranks_;
};

}  // namespace tutti
