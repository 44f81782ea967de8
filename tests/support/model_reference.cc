#include "tests/support/model_reference.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

#include <fmt/format.h>

#include "tests/support/reference.h"

namespace tutti::test {
namespace {

float pairwise_sum(std::span<const float> terms) {
  if (terms.size() == 1) return terms[0];
  return pairwise_sum(terms.first(terms.size() / 2)) + pairwise_sum(terms.last(terms.size() / 2));
}

double saturated(DataType type, double value) {
  return std::isfinite(value) ? std::clamp(value, -largest_of(type), largest_of(type)) : value;
}

}  // namespace

double rounded_to(DataType type, double value) { return decode(type, encode(type, value)); }

double largest_of(DataType type) {
  if (type == DataType::f32) return FLT_MAX;
  return decode(type, encode(type, HUGE_VAL) - 1);
}

void store_values(DataType type, const Values& values, std::byte* to) {
  for (size_t i = 0; i < values.size(); ++i) {
    const uint64_t bits = encode(type, values[i]);
    std::memcpy(to + i * size_of(type), &bits, size_of(type));
  }
}

Values load_values(DataType type, const std::byte* from, size_t count) {
  Values values(count);
  for (size_t i = 0; i < count; ++i) {
    uint64_t bits = 0;
    std::memcpy(&bits, from + i * size_of(type), size_of(type));
    values[i] = decode(type, bits);
  }
  return values;
}

std::string compare_values(const Values& got, const Values& expected) {
  if (got.size() != expected.size()) return "the counts differ";
  for (size_t i = 0; i < got.size(); ++i) {
    if (got[i] != expected[i] && !(std::isnan(got[i]) && std::isnan(expected[i])))
      return fmt::format("element {} of {} is {}, not {}", i, got.size(), got[i], expected[i]);
  }
  return {};
}

Values normal_values(DataType type, size_t count, std::mt19937_64& random) {
  Values values(count);
  std::normal_distribution<double> normal;
  for (double& value : values) value = rounded_to(type, normal(random));
  return values;
}

Values wild_values(DataType type, size_t count, std::mt19937_64& random) {
  const double top = largest_of(type);
  const std::array scales{1., 1., 1., 0., 1e-3, 50., top / 3, decode(type, 9), decode(type, 999)};
  const std::array<double, 8> outliers{NAN, INFINITY, -INFINITY, top, -top, 1000, -126, 126.5};
  Values values = normal_values(type, count, random);
  double scale = 1;
  for (double& value : values) {
    if (random() % 50 == 0) scale = scales[random() % scales.size()];
    value = rounded_to(type, random() % 200 == 0 ? outliers[random() % outliers.size()]
                                                 : saturated(type, value * scale));
  }
  return values;
}

Values reference_norm(DataType type, const Values& sum, Values& residual, const Values& weight,
                      float epsilon) {
  Values out(sum.size());
  for (size_t row = 0; row < sum.size(); row += weight.size()) {
    std::vector<float> squares(8192 / size_of(type));
    for (size_t i = 0; i < weight.size(); ++i) {
      double& x = residual[row + i];
      x = rounded_to(type, static_cast<float>(x) + static_cast<float>(sum[row + i]));
      squares[i % squares.size()] += static_cast<float>(x) * static_cast<float>(x);
    }
    const float factor =
        1 / std::sqrt(pairwise_sum(squares) / static_cast<float>(weight.size()) + epsilon);
    for (size_t i = 0; i < weight.size(); ++i) {
      out[row + i] = rounded_to(
          type, static_cast<float>(residual[row + i]) * factor * static_cast<float>(weight[i]));
    }
  }
  return out;
}

Values reference_compress(Compression format, DataType type, const Values& values) {
  Values result = values;
  for (size_t first = 0; first < values.size(); first += 32) {
    const auto block =
        std::span(result).subspan(first, std::min<size_t>(32, values.size() - first));
    double scale = FLT_MIN;
    for (const double value : block) {
      while (std::isfinite(value) && std::abs(value) > 126 * scale) scale *= 2;
    }
    for (double& value : block) {
      if (format == Compression::bf16)
        value = rounded_to(DataType::bf16, saturated(DataType::bf16, value));
      else
        value = saturated(type, std::nearbyint(value / scale) * scale);
    }
  }
  return result;
}

Values reference_compressed_reduce(Compression format, DataType type, Op op,
                                   const std::vector<Values>& inputs, bool gathered) {
  std::vector<Values> arrived(inputs.size());
  for (size_t source = 0; source < inputs.size(); ++source)
    arrived[source] = reference_compress(format, type, inputs[source]);
  Values result(inputs[0].size());
  std::vector<uint64_t> terms(inputs.size());
  for (size_t i = 0; i < result.size(); ++i) {
    for (size_t source = 0; source < inputs.size(); ++source)
      terms[source] = encode(DataType::f32, arrived[source][i]);
    result[i] = decode(DataType::f32, reference_reduce(DataType::f32, op, terms, terms.size()));
    if (std::abs(result[i]) > largest_of(type))
      result[i] = op == Op::avg ? saturated(type, result[i]) : rounded_to(type, result[i]);
  }
  if (gathered) result = reference_compress(format, type, result);
  for (double& value : result) value = rounded_to(type, value);
  return result;
}

}  // namespace tutti::test
