#pragma once

// The memory that each kind of call reads and writes, by which calls in different queues are
// ordered.

#include <array>

#include "collective/routes/dynamic_route.h"
#include "collective/routes/norm_route.h"

namespace tutti::cuda {

struct BufferUse {
  const std::byte* data;
  size_t bytes;
  bool writes;

  bool conflicts_with(const BufferUse& other) const {
    return (writes || other.writes) && data < other.data + other.bytes && other.data < data + bytes;
  }
};

inline std::array<BufferUse, 2> uses_of(const Plan& plan, int rank) {
  const int last = plan.ranks - 1;
  const size_t in = plan.in_offset(last) + plan.length(rank, last);
  const size_t out = plan.out_offset(last) + plan.length(last, rank);
  return {{{plan.in, plan.is_source(rank) ? in : 0, false},
           {plan.out, plan.is_target(rank) ? out : 0, true}}};
}

inline std::array<BufferUse, 4> uses_of_norm(const Call& call, const Plan& plan) {
  const NormArgs norm = norm_args_of(call, plan);
  return {{{plan.in, plan.bytes, false},
           {plan.out, plan.bytes, true},
           {norm.residual, plan.bytes, true},
           {norm.weight, norm.row_length * plan.unit, false}}};
}

inline std::array<BufferUse, 4> uses_of_dynamic(const Call& call, const Plan& plan) {
  const auto buffers = DynamicBuffers::of(call, plan);
  const size_t counts_bytes = plan.ranks * sizeof(int64_t);
  return {{{buffers.in.data, buffers.in.bytes, false},
           {buffers.out.data, buffers.out.bytes, true},
           {reinterpret_cast<const std::byte*>(buffers.in_counts), counts_bytes, false},
           {reinterpret_cast<const std::byte*>(buffers.out_counts), counts_bytes, true}}};
}

}  // namespace tutti::cuda
