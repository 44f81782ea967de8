#pragma once

#include <bit>
#include <cstdint>
#include <string>

#include <tutti/options.h>

#include "collective/shape.h"
#include "core/clock.h"
#include "core/hash.h"

namespace tutti {

enum class Collective : uint8_t {
  refused,
  allreduce,
  broadcast,
  reduce,
  allgather,
  reduce_scatter,
  gather,
  scatter,
  alltoall,
  barrier,
  allreduce_batch,
  allreduce_rms_norm,
  alltoallv_dynamic,
  allocate,
  register_memory,
  prepare,
  split,
  connect
};
const char* name(Collective collective);
// Collective::refused if there is no such name.
Collective collective_named(std::string_view text);
// Who sends and who receives.
constexpr CollShape shape_of(Collective collective) {
  switch (collective) {
    case Collective::broadcast:
      return {Role::root, Role::all};
    case Collective::reduce:
      return {Role::all, Role::root};
    case Collective::allgather:
      return {Role::owner, Role::all};
    case Collective::reduce_scatter:
      return {Role::all, Role::owner};
    case Collective::gather:
      return {Role::owner, Role::root};
    case Collective::scatter:
      return {Role::root, Role::owner};
    case Collective::alltoall:
      return {Role::owner, Role::owner};
    default:
      return {Role::all, Role::all};
  }
}

// Stands for the user's ReduceFunction.
inline constexpr Op kUserOp = static_cast<Op>(0xff);

// What all ranks must agree on, and the call's sequence number.
struct Call {
  // The value of `counts` in an alltoallv. Each rank knows only its own counts, so each pair of
  // ranks checks what it exchanges.
  static constexpr uint64_t kPairwiseCounts = 1;
  // The value of `counts` in a call with replicas, which cuts its data differently from a call on
  // one buffer. An average adds the number of replicas, since the divisor depends on it.
  static constexpr uint64_t kReplicas = 1;

  Collective collective = Collective::refused;
  DataType type = DataType::u8;
  Op op = Op::sum;
  bool on_device = false;
  int32_t root = 0;
  uint64_t count = 0;  // In an alltoallv_dynamic: how many of `type` make one element.
  // A hash of the per-rank counts, or of whatever else has no field. In a norm: the row's length.
  uint64_t counts = 0;
  uint32_t in_region = 0;  // The Region::id of the memory that holds a buffer, or 0.
  uint32_t out_region = 0;
  uint16_t subtype = 0;                         // Options::subtype
  Compression compression = Compression::none;  // As asked for, whether or not it pays.
  uint8_t is_captured = 0;                      // In a CUDA graph. May differ between ranks.
  float epsilon = 0;                            // Of a norm, which has no regions.

  uint64_t sequence = 0;  // From 1.
  // A hash of this call and all before it. Every flag and header carries it, so a rank that
  // agrees with a signature agrees with the whole history.
  uint64_t signature = 0;
  milliseconds timeout{};  // May differ between ranks.

  // Sends and receives have no sequence number.
  bool is_message() const { return sequence == 0; }
  uint64_t signature_after(uint64_t previous) const {
    const auto kind = static_cast<uint64_t>(collective) | static_cast<uint64_t>(type) << 8 |
                      static_cast<uint64_t>(op) << 16 | static_cast<uint64_t>(on_device) << 24 |
                      static_cast<uint64_t>(compression) << 25 | static_cast<uint64_t>(root) << 32 |
                      uint64_t{subtype} << 48;
    return mix(mix(mix(mix(previous, kind), count), counts),
               uint64_t{in_region} << 32 | out_region | std::bit_cast<uint32_t>(epsilon));
  }
};

// The arguments, as in "f32 x 1024, sum".
std::string describe_arguments(const Call& call);

// As in "call 7 (allreduce: f32 x 1024, sum)".
std::string describe(const Call& call);

// Whether no rank can finish the call before every rank has made it.
bool needs_every_rank(const Call& call);

// The name of the first field that differs, or null.
const char* first_difference(const Call& a, const Call& b);

}  // namespace tutti
