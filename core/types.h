#pragma once

#include <array>

#include <tutti/options.h>

#include "core/arithmetic.h"

namespace tutti {

inline constexpr std::array kTypeNames{"i8",  "u8",   "i16", "u16",    "i32",
                                       "u32", "i64",  "u64", "f8e4m3", "f8e5m2",
                                       "f16", "bf16", "f32", "f64",    "boolean"};
inline constexpr std::array kOpNames{"sum", "avg",     "product", "min",
                                     "max", "bit_and", "bit_or",  "bit_xor"};

inline constexpr std::array kCompressionNames{"none", "bf16", "int8"};

constexpr bool makes_sense(DataType type, Op op) {
  if (type == DataType::boolean) return op != Op::avg;
  return !is_float(type) || op < Op::bit_and;
}

constexpr size_t divide_up(size_t value, size_t unit) { return (value + unit - 1) / unit; }
constexpr size_t round_up(size_t value, size_t unit) { return divide_up(value, unit) * unit; }

inline constexpr size_t kKiB = 1024;
inline constexpr size_t kMiB = 1024 * kKiB;
inline constexpr size_t kCacheLine = 64;

}  // namespace tutti
