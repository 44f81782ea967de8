#pragma once

#include <tutti/error.h>

#include "collective/dynamic_counts.h"
#include "collective/plan.h"

namespace tutti {

// The buffers of an `alltoallv_dynamic`, which its Plan lists in `whole.buffers`.
struct DynamicBuffers {
  BufferRef in;
  BufferRef out;
  const int64_t* in_counts;
  int64_t* out_counts;
  size_t element;  // The bytes of what the counts count.

  static DynamicBuffers of(const Call& call, const Plan& plan) {
    const std::span<const BufferRef> buffers = plan.whole.buffers;
    return {buffers[0], buffers[1], reinterpret_cast<const int64_t*>(buffers[2].data),
            reinterpret_cast<int64_t*>(buffers[3].data), call.count * plan.unit};
  }
};

// The failure for a fault that `rank` found in call number `sequence`.
Error counts_error(uint64_t sequence, int rank, const CountsFault& fault);

// Sets `bounds` to where each part of a buffer of `capacity` bytes starts, and returns the bytes of
// the longest. Throws the `counts_error` of `rank` if they do not fit.
size_t counts_to_bounds(const Call& call, int rank, std::span<const int64_t> counts, size_t element,
                        size_t capacity, CountsFault::Kind too_many, std::vector<size_t>& bounds);

// `alltoallv_dynamic` on host memory: an alltoall of the counts, and then an alltoallv.
class DynamicRoute final : public HostRoute {
 public:
  DynamicRoute(HostRoute& ranks, int rank) : ranks_(ranks), rank_(rank) {}
  void run(const Call& call, const Plan& plan) override;

 private:
  HostRoute& ranks_;
  int rank_;
  std::vector<size_t> bounds_;
  std::vector<size_t> out_bounds_;
};

}  // namespace tutti
