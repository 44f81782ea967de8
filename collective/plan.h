#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <span>
#include <vector>

#include <tutti/memory.h>

#include "collective/call.h"
#include "collective/dispatch_log.h"
#include "collective/shape.h"
#include "core/compression.h"
#include "core/copy.h"
#include "core/reduce.h"
#include "core/settings.h"
#include "core/types.h"

namespace tutti {

// Registered memory: one buffer on each rank.
struct Region {
  uint32_t id = 0;  // The sequence number of the call that made the region.
  Location where = Location::host();
  std::byte* data = nullptr;
  size_t bytes = 0;
  // Each rank's buffer, as mapped in this process. Empty, on all ranks, if some rank cannot map
  // them.
  std::vector<std::byte*> peer_data{};
  // Whether all ranks are threads of this process, so that none can be stopped while another runs.
  bool among_threads = false;
  std::vector<std::shared_ptr<void>> resources{};
};

// One of several buffers of a call.
struct BufferRef {
  std::byte* data;
  size_t bytes;
};

// Some ranks of a communicator, which run a collective among themselves. Empty: all of them.
struct Team {
  std::span<const int> ranks{};
  int index = 0;  // This rank's position in `ranks`.

  int rank_of(int member) const { return ranks.empty() ? member : ranks[member]; }
  int index_or(int rank) const { return ranks.empty() ? rank : index; }
};

// The fields that apply only to a call as the program made it. `Plan::step_on` clears them in the
// steps that a route cuts the call into.
struct WholeCall {
  // The registered memory that holds the buffers. Set, on all ranks, only if every rank can map it.
  const Region* in_region = nullptr;
  const Region* out_region = nullptr;
  // alltoallv: where each part of the output starts. `bounds` cuts the input.
  const size_t* out_bounds = nullptr;
  // Replicas or a batch, in place of `in` and `out`. Or see norm_route.h and dynamic_route.h.
  std::span<const BufferRef> buffers{};
  int root_buffer = 0;
  RouteKind route = RouteKind::automatic;  // From the tuning table.
};

// One rank's side of a collective, or of one step of it.
struct Plan : CollShape {
  const std::byte* in = nullptr;
  std::byte* out = nullptr;
  Reduction reduction{};
  double factor = 1;  // Multiplies this rank's input.
  const ReduceFunction* function = nullptr;
  bool omits_own = false;  // An alltoall that neither reads nor writes the rank's own part.
  Compression compression = Compression::none;  // On the slow links that the call crosses.
  int stripe = -1;  // The one stripe, and so the NIC, to send on. -1: any.
  Team team{};
  Algorithm algorithm = Algorithm::automatic;  // From the tuning table.
  DispatchLog* dispatch_log = nullptr;         // Null unless a trace or the debug log is on.
  WholeCall whole{};

  // Each rank knows only its own counts.
  bool is_alltoallv() const { return whole.out_bounds != nullptr; }
  // The ranks can work on each other's buffers directly.
  bool is_zero_copy() const { return whole.in_region != nullptr; }

  bool is_compressed() const { return compression != Compression::none; }
  // Routes cut a compressed call only between blocks, so that its result does not depend on where.
  // This is the unit at which to cut, and the longest cut of at most `size` bytes, or else one
  // unit.
  static constexpr size_t kCompressedCut = kBlockElements * sizeof(float);
  size_t cut_unit() const { return is_compressed() ? kCompressedCut : kCacheLine; }
  size_t cut_within(size_t size) const {
    return is_compressed() ? std::max<size_t>(size / cut_unit(), 1) * cut_unit() : size;
  }

  // In an alltoall, the part of the output that comes from `source`.
  Range out_part(int source) const {
    if (!is_alltoallv()) return part(source);
    CollShape output = *this;
    output.bounds = whole.out_bounds;
    return output.part(source);
  }

  Algorithm algorithm_or(Algorithm otherwise) const {
    return algorithm != Algorithm::automatic ? algorithm : otherwise;
  }

  // Each route calls this with what it is about to run.
  void log_dispatch(const Call& call, const Dispatch& dispatch) const {
    if (dispatch_log != nullptr) dispatch_log->add(call, dispatch);
  }

  // The plan of a step that runs `shape` on other buffers, such as a chunk packed into scratch.
  Plan step_on(const CollShape& shape, const std::byte* step_in, std::byte* step_out) const {
    Plan step = *this;
    static_cast<CollShape&>(step) = shape;
    step.in = step_in;
    step.out = step_out;
    step.whole = {};
    return step;
  }

  // The same collective on a range of every part, without packing.
  Plan subrange(Range range) const {
    Plan result = step_on(*this, in != nullptr ? in + range.begin : in,
                          out != nullptr ? out + range.begin : out);
    if (bounds == nullptr && stride == 0) result.stride = bytes;
    result.bytes = range.size;
    result.skip = skip + range.begin;
    return result;
  }

  // Host memory: copies `size` bytes of the input, scaled.
  void load(size_t offset, std::byte* to, size_t size) const { load_from(in + offset, to, size); }
  void load_from(const std::byte* from, std::byte* to, size_t size) const {
    if (factor != 1)
      scale(reduction.type, factor, from, to, size / unit);
    else if (to != from)
      copy_bytes(to, from, size);
  }

  // Host memory: reduces `size` bytes.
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

// A way to run collectives on host memory. `run` returns when this rank's work is done.
class HostRoute {
 public:
  virtual ~HostRoute() = default;
  virtual void run(const Call& call, const Plan& plan) = 0;
  // An allreduce in place of the `plan.bytes` that `buffers` hold together, if the route can do
  // that without a packed copy. Returns whether it can.
  virtual bool run_unpacked(const Call& /*call*/, const Plan& /*plan*/,
                            std::span<const BufferRef> /*buffers*/) {
    return false;
  }
};

}  // namespace tutti
