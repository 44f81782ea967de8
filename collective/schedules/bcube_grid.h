#pragma once

// The arrangement of ranks in bcube, halving-doubling and recursive doubling. The schedules and the
// cost model both take it from here.

#include <algorithm>
#include <array>

namespace tutti {

// The first `size` ranks form a grid with sides of `base`, of which the last may be shorter. The
// grid has more than half of the ranks, so each extra rank can have its own partner in it. For
// example, 14 ranks with base 4 make a grid of 4 x 3, and 2 extra ranks.
struct BcubeGrid {
  // One dimension. Its peers are the ranks whose coordinates differ in this digit alone.
  struct Level {
    int stride;  // The product of the earlier levels' sides.
    int side;

    int digit_of(int rank) const { return rank / stride % side; }
    int peer_of(int rank, int digit) const { return rank + (digit - digit_of(rank)) * stride; }
  };
  // Each level at least doubles `size`, which is an int.
  static constexpr int kMaxDepth = 32;

  BcubeGrid(int ranks, int base) {
    for (int side = std::min(base, ranks); side > 1; side = std::min(base, ranks / size)) {
      levels[depth++] = {size, side};
      size *= side;
    }
  }

  int size = 1;
  int depth = 0;
  std::array<Level, kMaxDepth> levels{};
};

}  // namespace tutti
