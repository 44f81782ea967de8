#pragma once

// Calls on several host buffers of one rank, as calls on one.

#include "collective/plan.h"
#include "core/types.h"

namespace tutti {

// Combines the replicas, runs the collective on the first, and spreads the result.
class ReplicaRoute final : public HostRoute {
 public:
  ReplicaRoute(HostRoute& ranks, int rank) : ranks_(ranks), rank_(rank) {}
  void run(const Call& call, const Plan& plan) override;

 private:
  HostRoute& ranks_;
  int rank_;
  std::vector<std::byte*> addresses_;
};

// Packs small buffers together, so that they share the cost of one allreduce.
class BatchRoute final : public HostRoute {
 public:
  explicit BatchRoute(HostRoute& ranks) : ranks_(ranks) {}
  void run(const Call& call, const Plan& plan) override;

 private:
  HostRoute& ranks_;
  std::vector<std::byte> packed_;
};

// The limits of one pack of a batch.
struct Packing {
  size_t alone;  // A buffer of this size is not worth copying.
  size_t capacity;
  size_t max_buffers;
  size_t alignment;
};

// Calls `visit(buffers, packed size)` on consecutive runs of `buffers`.
template <class Visit>
void for_each_pack(std::span<const BufferRef> buffers, const Packing& limits, Visit visit) {
  while (!buffers.empty()) {
    size_t count = 0;
    size_t bytes = 0;
    while (count < std::min(buffers.size(), limits.max_buffers) &&
           buffers[count].bytes < limits.alone && bytes + buffers[count].bytes <= limits.capacity) {
      bytes += round_up(buffers[count++].bytes, limits.alignment);
    }
    count = std::max<size_t>(count, 1);
    if (count == 1) bytes = buffers[0].bytes;
    if (bytes > 0) visit(buffers.first(count), bytes);
    buffers = buffers.subspan(count);
  }
}

// `plan`, on `bytes` at `data` in place.
inline Plan in_place_on(const Plan& plan, std::byte* data, size_t bytes) {
  Plan result = plan.step_on(plan, data, data);
  result.bytes = bytes;
  return result;
}

}  // namespace tutti
