#include "collective/routes/dynamic_route.h"

#include <algorithm>

#include "core/error.h"

namespace tutti {

Error counts_error(uint64_t sequence, int rank, const CountsFault& fault) {
  std::string cause;
  if (fault.kind == CountsFault::Kind::negative)
    cause = fmt::format("has a count of {} for rank {}", fault.count, fault.peer);
  else if (fault.kind == CountsFault::Kind::past_input)
    cause = fmt::format("would send {} elements, but its in has {}", fault.count, fault.capacity);
  else
    cause = fmt::format("would receive {} elements, but its out has room for {}", fault.count,
                        fault.capacity);
  return {ErrorCode::mismatch,
          fmt::format("in call {} (alltoallv_dynamic), rank {} {}", sequence, rank, cause),
          {rank}};
}

void DynamicRoute::run(const Call& call, const Plan& plan) {
  const DynamicBuffers buffers = DynamicBuffers::of(call, plan);
  Plan data = plan.step_on(plan, plan.in, plan.out);
  const auto to_bounds = [&](const int64_t* counts, const BufferRef& buffer,
                             CountsFault::Kind too_many, std::vector<size_t>& bounds) {
    if (const CountsFault fault =
            check_counts(counts, plan.ranks, buffer.bytes / buffers.element, too_many))
      throw counts_error(call.sequence, rank_, fault);
    bounds.assign(1, 0);
    for (const int64_t count : std::span(counts, plan.ranks)) {
      bounds.push_back(bounds.back() + count * buffers.element);
      data.bytes = std::max<size_t>(data.bytes, count * buffers.element);
    }
    return bounds.data();
  };

  data.bounds = to_bounds(buffers.in_counts, buffers.in, CountsFault::Kind::past_input, bounds_);
  ranks_.run(call, plan.step_on(
                       {Role::owner, Role::owner, sizeof(int64_t), plan.ranks, 0, sizeof(int64_t)},
                       reinterpret_cast<const std::byte*>(buffers.in_counts),
                       reinterpret_cast<std::byte*>(buffers.out_counts)));
  data.whole.out_bounds =
      to_bounds(buffers.out_counts, buffers.out, CountsFault::Kind::past_output, out_bounds_);
  ranks_.run(call, data);
}

}  // namespace tutti
