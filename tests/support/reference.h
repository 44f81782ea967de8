#pragma once

// What the library must compute, one element at a time. Elements are held as their bits.

#include <span>
#include <vector>

#include <tutti/types.h>

namespace tutti::test {

std::vector<DataType> all_types();
std::vector<Op> ops_for(DataType type);

uint64_t encode(DataType type, double value);
double decode(DataType type, uint64_t bits);

// Left to right; narrow floats in `float`, rounded once.
uint64_t reference_reduce(DataType type, Op op, std::span<const uint64_t> terms, size_t divisor);
uint64_t reference_scale(DataType type, uint64_t bits, double factor);

// The input of `source`, one of `sources`, at a `place` that stands for the call and the index.
// With `exact_values`, floats reduce to the same result in any order; without, they round. Integer
// sums and products overflow and wrap in either case.
uint64_t sample(DataType type, Op op, bool exact_values, uint64_t place, int source, int sources);

}  // namespace tutti::test
