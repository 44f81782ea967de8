#pragma once

// The checks on the counts of an `alltoallv_dynamic`, for host code and kernels alike.

#include <cstdint>

#include "core/arithmetic.h"

namespace tutti {

// What a rank found wrong with the counts that it sends or receives.
struct CountsFault {
  enum class Kind : uint32_t { none, negative, past_input, past_output, unpaired };

  Kind kind = Kind::none;
  int32_t peer = 0;       // The rank whose count is negative, or is not the expected one.
  int64_t count = 0;      // That count, or the total.
  uint64_t capacity = 0;  // Or the expected count.

  TUTTI_INLINE explicit operator bool() const { return kind != Kind::none; }
};

// `too_many` is the fault if the counts add up to more than `capacity`. They lie `stride` apart.
TUTTI_INLINE CountsFault check_counts(const int64_t* counts, int ranks, uint64_t capacity,
                                      CountsFault::Kind too_many, int stride = 1) {
  int64_t total = 0;
  for (int peer = 0; peer < ranks; ++peer) {
    const int64_t count = counts[peer * stride];
    if (count < 0) return {CountsFault::Kind::negative, peer, count};
    total = count > INT64_MAX - total ? INT64_MAX : total + count;
  }
  if (static_cast<uint64_t>(total) > capacity) return {too_many, 0, total, capacity};
  return {};
}

}  // namespace tutti
