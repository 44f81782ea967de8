#pragma once

namespace tutti::cuda {

// The most ranks that the kernels of `peer` and `shared-gpu` are built for.
inline constexpr int kMaxLocalRanks = 8;

}  // namespace tutti::cuda
