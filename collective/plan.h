#pragma once

#include <cstring>
#include <memory>
#include <span>
#include <vector>

#include <tutti/memory.h>

#include "collective/call.h"
#include "collective/shape.h"
#include "core/reduce.h"
#include "core/settings.h"

namespace tutti {

// Registered memory: one buffer on each rank.
struct Region {
  uint32_t id = 0;  // The number of the call that made it.
  Location where = Location::host();
  std::byte* data = nullptr;
  size_t bytes = 0;
  // Each rank's buffer as this rank reaches it. Empty, on all ranks, if some cannot.
  std::vector<std::byte*> views{};
  // Whether all ranks are threads of this process. None can then be stopped while another runs.
  bool among_threads = false;
  std::vector<std::shared_ptr<void>> resources{};
};

// One of several buffers of a call.
struct BufferRef {
  std::byte* data;
  size_t bytes;
};

// Some ranks of a group, which run a collective among themselves. Empty: all of them.
struct Team {
  std::span<const int> ranks{};
  int index = 0;  // This rank's.

  int rank_of(int member) const { return ranks.empty() ? member : ranks[member]; }
  int index_or(int rank) const { return ranks.empty() ? rank : index; }
};

// One rank's side of a collective.
struct Plan : CollShape {
  const std::byte* in = nullptr;
  std::byte* out = nullptr;
  Reduction reduction{};
  double factor = 1;  // On this rank's input.
  const ReduceFunction* function = nullptr;
  // Set, on all ranks, where both buffers can be reached where they lie.
  const Region* in_region = nullptr;
  const Region* out_region = nullptr;
  // An uneven alltoall, where `bounds` cuts the input and only this rank knows it, has these for
  // its output.
  const size_t* out_bounds = nullptr;
  bool omits_own = false;  // An alltoall that neither reads nor writes the rank's own part.
  int stripe = -1;         // The one stripe, and so the NIC, to leave by. -1: any.
  std::span<const BufferRef> buffers{};  // In place of `in` and `out`: replicas, or a batch.
  int root_buffer = 0;
  Team team{};
  // From the tuning table. The route is that of the whole call, and not of its steps.
  RouteKind route = RouteKind::automatic;
  Algorithm algorithm = Algorithm::automatic;

  // In an alltoall, the part of the output that comes from `source`.
  Range out_part(int source) const {
    if (out_bounds == nullptr) return part(source);
    return {out_bounds[source], out_bounds[source + 1] - out_bounds[source]};
  }

  Algorithm algorithm_or(Algorithm otherwise) const {
    return algorithm != Algorithm::automatic ? algorithm : otherwise;
  }

  // The plan for `chunk`, once its input is packed at `packed_in`.
  Plan through(const CollShape& chunk, const std::byte* packed_in, std::byte* packed_out) const {
    Plan result{chunk, packed_in, packed_out, reduction, factor, function};
    result.omits_own = omits_own;
    result.stripe = stripe;
    result.team = team;
    result.algorithm = algorithm;
    return result;
  }

  // The same collective on some bytes of every part, where they lie.
  Plan subrange(Range range) const {
    Plan result = through(*this, in != nullptr ? in + range.begin : in,
                          out != nullptr ? out + range.begin : out);
    if (bounds == nullptr && stride == 0) result.stride = bytes;
    result.bytes = range.size;
    result.skip = skip + range.begin;
    return result;
  }

  // Host memory: copies `size` bytes of the input, scaled.
  void load(size_t offset, std::byte* to, size_t size) const {
    if (factor != 1)
      scale(reduction.type, factor, in + offset, to, size / unit);
    else if (to != in + offset)
      std::memcpy(to, in + offset, size);
  }

  // Host memory: folds `size` bytes.
  void reduce(std::span<const std::byte* const> sources, std::span<std::byte* const> sinks,
              size_t size) const {
    reduce(sources, sinks, size, reduction);
  }
  // The same for one stage of the reduction.
  void reduce(std::span<const std::byte* const> sources, std::span<std::byte* const> sinks,
              size_t size, const Reduction& stage, const float* weights = nullptr) const {
    if (function != nullptr) return reduce_into(*function, unit, sources, sinks, size / unit);
    reduce_into(stage, sources, sinks, size / unit, weights);
  }
};

// A way to run collectives on host memory. `run` returns when this rank's part is done.
class HostRoute {
 public:
  virtual ~HostRoute() = default;
  virtual void run(const Call& call, const Plan& plan) = 0;
};

}  // namespace tutti
