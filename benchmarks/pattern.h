#pragma once

#include "benchmarks/case.h"

namespace tutti::bench {

// Inputs that differ by rank, buffer, index and call, and the expected outputs. The values are
// small enough that a sum is exact in any order. They repeat with a prime period, so a gigabyte is
// filled and checked at the speed of a copy.
class Pattern {
 public:
  Pattern(const Case& row, unsigned call) : row_(row), call_(call) {}

  void fill(int buffer, std::byte* data) const;
  // How many elements of an output are wrong.
  size_t count_wrong(const std::byte* data) const;

 private:
  int input(int source, size_t index) const;
  double reduced(size_t index) const;
  size_t count_wrong_in_norm(const std::byte* data) const;
  // One period of `value(index)`, encoded.
  std::vector<std::byte> period(const std::function<double(size_t)>& value) const;

  const Case& row_;
  unsigned call_;
};

}  // namespace tutti::bench
