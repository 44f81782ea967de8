#include "collective/routes/dynamic_route.h"

#include "collective/health/diagnosis.h"

#include <algorithm>

#include "core/error.h"

namespace tutti {

Error counts_error(uint64_t sequence, int rank, const CountsFault& fault) {
  if (fault.kind == CountsFault::Kind::unpaired) {
    return unpaired_counts({.collective = Collective::alltoall, .sequence = sequence}, fault.peer,
                           fault.count, rank, fault.capacity);
  }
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

size_t counts_to_bounds(const Call& call, int rank, std::span<const int64_t> counts, size_t element,
                        size_t capacity, CountsFault::Kind too_many, std::vector<size_t>& bounds) {
  if (const CountsFault fault = check_counts(counts.data(), static_cast<int>(counts.size()),
                                             capacity / element, too_many))
    throw counts_error(call.sequence, rank, fault);
  bounds.assign(1, 0);
  for (const int64_t count : counts) bounds.push_back(bounds.back() + count * element);
  return *std::max_element(counts.begin(), counts.end()) * element;
}

void DynamicRoute::run(const Call& call, const Plan& plan) {
  const DynamicBuffers buffers = DynamicBuffers::of(call, plan);
  const size_t ranks = plan.ranks;
  const size_t longest_sent =
      counts_to_bounds(call, rank_, {buffers.in_counts, ranks}, buffers.element, buffers.in.bytes,
                       CountsFault::Kind::past_input, bounds_);
  const CollShape counts{Role::owner, Role::owner, sizeof(int64_t), plan.ranks, 0, sizeof(int64_t)};
  ranks_.run(call, plan.step_on(counts, reinterpret_cast<const std::byte*>(buffers.in_counts),
                                reinterpret_cast<std::byte*>(buffers.out_counts)));
  const size_t longest_received =
      counts_to_bounds(call, rank_, {buffers.out_counts, ranks}, buffers.element, buffers.out.bytes,
                       CountsFault::Kind::past_output, out_bounds_);

  Plan data = plan.step_on(plan, plan.in, plan.out);
  data.bytes = std::max(longest_sent, longest_received);
  data.bounds = bounds_.data();
  data.whole.out_bounds = out_bounds_.data();
  ranks_.run(call, data);
}

}  // namespace tutti
