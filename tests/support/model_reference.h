#pragma once

// What the norm and the compressed formats must compute, as the manual words it. Values are held
// as `double`, and are exact values of their element type.

#include <array>
#include <cstddef>
#include <random>
#include <vector>

#include <tutti/options.h>

namespace tutti::test {

using Values = std::vector<double>;

inline constexpr std::array kModelFloats{DataType::f32, DataType::f16, DataType::bf16};

double rounded_to(DataType type, double value);
double largest_of(DataType type);
void store_values(DataType type, const Values& values, std::byte* to);
Values load_values(DataType type, const std::byte* from, size_t count);
// Describes the first difference, or is empty. NaN equals NaN.
std::string compare_values(const Values& got, const Values& expected);

Values normal_values(DataType type, size_t count, std::mt19937_64& random);
// Runs of normal values at scales from subnormal to the largest, with outliers, zeros, NaN and
// infinities among them.
Values wild_values(DataType type, size_t count, std::mt19937_64& random);

// Adds `sum` to `residual`, and returns the normalised rows.
Values reference_norm(DataType type, const Values& sum, Values& residual, const Values& weight,
                      float epsilon);

// What `values` become on the way.
Values reference_compress(Compression format, DataType type, const Values& values);
// The reduction of `inputs`, each compressed first. With `gathered`, it is compressed again.
Values reference_compressed_reduce(Compression format, DataType type, Op op,
                                   const std::vector<Values>& inputs, bool gathered);

}  // namespace tutti::test
