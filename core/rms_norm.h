#pragma once

// The one definition of the norm in `allreduce_rms_norm`, so that the host and the kernels give the
// same bits. For each row, in `float`, and with no fused multiply-add:
//
//   1. x = residual + sum, rounded to the element type. That is the new residual.
//   2. The row is read kNormStrideBytes at a time, and each position in that stride adds up its own
//      squares of x. These sums are added as a binary tree, neighbours first.
//   3. out = x * inverse_rms * weight, from left to right, rounded to the element type.
//
// The stride is what 512 threads load at 16 bytes each, so the tree's levels lie within a thread,
// within a warp, and then between warps. Positions past the row's end hold 0, and change nothing.

#include <cmath>
#include <cstddef>

#include "core/arithmetic.h"

namespace tutti {

inline constexpr size_t kNormStrideBytes = 8192;

TUTTI_INLINE float inverse_rms(float sum_of_squares, size_t row_length, float epsilon) {
  return 1.F / sqrtf(sum_of_squares / static_cast<float>(row_length) + epsilon);
}

// V is `float` or a vector of them.
template <class V>
TUTTI_INLINE V normalized(V x, float inverse_rms, V weight) {
  return x * inverse_rms * weight;
}

struct NormArgs {
  DataType type;
  size_t rows;
  size_t row_length;
  float epsilon;
  const std::byte* sum;
  std::byte* residual;
  const std::byte* weight;
  std::byte* out;  // May be `sum`.
};

// On the host, with the fastest build of the loops.
void add_and_normalize(const NormArgs& args);

}  // namespace tutti
