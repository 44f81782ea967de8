#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include <tutti/options.h>

#include "core/arithmetic.h"

namespace tutti {

// Reduces `count` elements of the sources, left to right, and stores the result in every sink. A
// sink may be one of the sources, but may not overlap one in any other way.
struct ReduceArgs {
  Reduction reduction;
  const std::byte* const* sources;
  size_t source_count;
  std::byte* const* sinks;
  size_t sink_count;
  size_t count;
  double factor = 1;               // One more term of a floating-point product.
  const float* weights = nullptr;  // In a floating-point average: a factor on each source.
};

struct CompressArgs;
struct NormArgs;

// One build of the host loops.
struct Reducer {
  const char* name;
  void (*run)(const ReduceArgs&);
  void (*compress)(const CompressArgs&);
  void (*normalize)(const NormArgs&);
};

// The builds that this processor can run, fastest first.
std::vector<Reducer> available_reducers();

// Runs a ReduceArgs with the fastest build. One source and no divisor is a copy.
void reduce_into(const Reduction& reduction, std::span<const std::byte* const> sources,
                 std::span<std::byte* const> sinks, size_t count, const float* weights = nullptr);

// The same reduction with the user's function.
void reduce_into(const ReduceFunction& function, size_t element,
                 std::span<const std::byte* const> sources, std::span<std::byte* const> sinks,
                 size_t count);

// Multiplies floating-point elements by `factor`, and rounds them to their own type.
void scale(DataType type, double factor, const std::byte* from, std::byte* to, size_t count);

}  // namespace tutti
