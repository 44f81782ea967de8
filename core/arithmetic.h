#pragma once

// The one definition of what a reduction computes. Kernels apply it to scalars, and the host to
// vectors, so both give the same bits.

#include <cstdint>
#include <type_traits>

#include <tutti/types.h>

#ifdef __CUDACC__
#define TUTTI_INLINE __host__ __device__ __forceinline__
#else
// Always inlined: a shared copy could hold instructions that only one build of the host loops may
// use.
#define TUTTI_INLINE inline __attribute__((always_inline))
#endif

namespace tutti {

// How to fold. `op` is never `avg`: that is a sum with a divisor.
struct Reduction {
  DataType type = DataType::u8;
  Op op = Op::sum;
  uint32_t divisor = 1;
};

// `terms` is the number of inputs over all ranks.
constexpr Reduction make_reduction(DataType type, Op op, uint32_t terms) {
  if (type == DataType::boolean) {
    const bool any = op == Op::sum || op == Op::max || op == Op::bit_or;
    return {DataType::u8, op == Op::bit_xor ? op : any ? Op::bit_or : Op::bit_and};
  }
  return op == Op::avg ? Reduction{type, Op::sum, terms} : Reduction{type, op};
}

// An element is stored as `Stored` and accumulated as `Wide`.
template <DataType Type, class StoredType, class WideType = StoredType>
struct Element {
  static constexpr DataType kType = Type;
  static constexpr bool kFloat = std::is_floating_point_v<WideType>;
  static constexpr bool kNarrow = !std::is_same_v<StoredType, WideType>;
  using Stored = StoredType;
  using Wide = WideType;
};

// Calls `visit` with the Element of `type`.
template <class Visit>
TUTTI_INLINE decltype(auto) with_element(DataType type, Visit&& visit) {
  using T = DataType;
  switch (type) {
    case T::i8:
      return visit(Element<T::i8, int8_t>{});
    case T::i16:
      return visit(Element<T::i16, int16_t>{});
    case T::u16:
      return visit(Element<T::u16, uint16_t>{});
    case T::i32:
      return visit(Element<T::i32, int32_t>{});
    case T::u32:
      return visit(Element<T::u32, uint32_t>{});
    case T::i64:
      return visit(Element<T::i64, int64_t>{});
    case T::u64:
      return visit(Element<T::u64, uint64_t>{});
    case T::f8e4m3:
      return visit(Element<T::f8e4m3, uint8_t, float>{});
    case T::f8e5m2:
      return visit(Element<T::f8e5m2, uint8_t, float>{});
    case T::f16:
      return visit(Element<T::f16, uint16_t, float>{});
    case T::bf16:
      return visit(Element<T::bf16, uint16_t, float>{});
    case T::f32:
      return visit(Element<T::f32, float>{});
    case T::f64:
      return visit(Element<T::f64, double>{});
    default:
      return visit(Element<T::u8, uint8_t>{});
  }
}

template <Op Value>
struct OpConstant {
  static constexpr Op kOp = Value;
};

// Calls `visit` with the OpConstant of `op`, for the operations that element E has.
template <class E, class Visit>
TUTTI_INLINE void with_op(Op op, Visit&& visit) {
  if (op == Op::sum) return visit(OpConstant<Op::sum>{});
  if (op == Op::product) return visit(OpConstant<Op::product>{});
  if (op == Op::min) return visit(OpConstant<Op::min>{});
  if (op == Op::max) return visit(OpConstant<Op::max>{});
  if constexpr (!E::kFloat) {
    if (op == Op::bit_and) return visit(OpConstant<Op::bit_and>{});
    if (op == Op::bit_or) return visit(OpConstant<Op::bit_or>{});
    visit(OpConstant<Op::bit_xor>{});
  }
}

// The type in which O combines two `Wide` values. Integers add and multiply unsigned, to wrap.
template <class Wide, Op O>
using Operand =
    typename std::conditional_t<std::is_integral_v<Wide> && O != Op::min && O != Op::max,
                                std::make_unsigned<Wide>, std::remove_cv<Wide>>::type;

// V is an Operand or a vector of them. Min and max propagate NaN, and keep `a` on a tie.
template <Op O, class V>
TUTTI_INLINE V combine(V a, V b) {
  if constexpr (O == Op::sum)
    return static_cast<V>(a + b);
  else if constexpr (O == Op::product)
    return static_cast<V>(a * b);
  else if constexpr (O == Op::min)
    return ((b < a) | (b != b)) ? b : a;  // NOLINT(misc-redundant-expression)
  else if constexpr (O == Op::max)
    return ((b > a) | (b != b)) ? b : a;  // NOLINT(misc-redundant-expression)
  else if constexpr (O == Op::bit_and)
    return static_cast<V>(a & b);
  else if constexpr (O == Op::bit_or)
    return static_cast<V>(a | b);
  else
    return static_cast<V>(a ^ b);
}

// The one division of an average. Integers truncate, in a type that holds any divisor.
template <class Wide>
TUTTI_INLINE Wide divide(Wide sum, uint32_t divisor) {
  using Integer = std::conditional_t<std::is_signed_v<Wide>, int32_t, uint32_t>;
  using Divisor = std::conditional_t<(sizeof(Wide) < 4), Integer, Wide>;
  return static_cast<Wide>(sum / static_cast<Divisor>(divisor));
}

}  // namespace tutti
