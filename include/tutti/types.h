#pragma once

// Element types and reduction operations.

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <tutti/export.h>

namespace tutti {

enum class DataType : std::uint8_t {
  i8,
  u8,
  i16,
  u16,
  i32,
  u32,
  i64,
  u64,
  f8e4m3,
  f8e5m2,
  f16,
  bf16,
  f32,
  f64,
  boolean
};

/// Bitwise operations take integers and booleans. On booleans, `sum` and `max` mean "or",
/// `product` and `min` mean "and", and there is no `avg`.
enum class Op : std::uint8_t { sum, avg, product, min, max, bit_and, bit_or, bit_xor };

TUTTI_API const char* name(DataType type) noexcept;
TUTTI_API const char* name(Op op) noexcept;

constexpr std::size_t size_of(DataType type) noexcept {
  switch (type) {
    case DataType::i16:
    case DataType::u16:
    case DataType::f16:
    case DataType::bf16:
      return 2;
    case DataType::i32:
    case DataType::u32:
    case DataType::f32:
      return 4;
    case DataType::i64:
    case DataType::u64:
    case DataType::f64:
      return 8;
    default:
      return 1;
  }
}

template <DataType Type>
using DataTypeConstant = std::integral_constant<DataType, Type>;

/// Maps a C++ type to its `DataType`. Specialise it for a half type of your own.
template <class T, class = void>
struct DataTypeOf {};

template <class T>
struct DataTypeOf<T, std::enable_if_t<std::is_integral_v<T> && sizeof(T) <= 8>>
    : DataTypeConstant<sizeof(T) == 1   ? (std::is_signed_v<T> ? DataType::i8 : DataType::u8)
                       : sizeof(T) == 2 ? (std::is_signed_v<T> ? DataType::i16 : DataType::u16)
                       : sizeof(T) == 4 ? (std::is_signed_v<T> ? DataType::i32 : DataType::u32)
                                        : (std::is_signed_v<T> ? DataType::i64 : DataType::u64)> {};
template <>
struct DataTypeOf<bool> : DataTypeConstant<DataType::boolean> {};
template <>
struct DataTypeOf<std::byte> : DataTypeConstant<DataType::u8> {};
template <>
struct DataTypeOf<float> : DataTypeConstant<DataType::f32> {};
template <>
struct DataTypeOf<double> : DataTypeConstant<DataType::f64> {};

}  // namespace tutti
