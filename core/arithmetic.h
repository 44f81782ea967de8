#pragma once

// The one definition of what a reduction computes. Kernels apply it to scalars, and the host to
// vectors, so both give the same bits.

#include <cstdint>
#include <limits>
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

constexpr bool is_float(DataType type) { return type >= DataType::f8e4m3 && type <= DataType::f64; }

// The types that models compute in, which norms and compression take.
constexpr bool is_model_float(DataType type) {
  return type >= DataType::f16 && type <= DataType::f32;
}

// How to reduce. `op` is never `avg`: that is a sum with a divisor.
//
// A floating-point average that takes several stages must not overflow in between. So each earlier
// stage divides its sum by a power of two, which is exact. The last stage then divides only by what
// remains of the divisor.
struct Reduction {
  DataType type = DataType::u8;
  Op op = Op::sum;
  uint32_t divisor = 1;
  uint32_t divided = 1;  // What earlier stages have divided the inputs by.

  constexpr bool averages_floats() const { return divisor != 1 && is_float(type); }
  // Whether it is a sum of f16, bf16 or f32, for which there are leaner kernels.
  constexpr bool sums_model_floats() const {
    return is_model_float(type) && op == Op::sum && divisor == 1;
  }
  // The reduction for an earlier stage, which sums up to `terms` of the inputs.
  constexpr Reduction partial(uint32_t terms) const {
    uint32_t power = 1;
    while (averages_floats() && power < terms) power *= 2;
    return {type, op, power};
  }
  // The reduction that remains after the earlier `stage`.
  constexpr Reduction after(const Reduction& stage) const {
    return {type, op, divisor, divided * stage.divisor};
  }
  template <class Wide>
  TUTTI_INLINE Wide float_divisor() const {
    const auto whole = static_cast<Wide>(divisor);
    return divided == 1 ? whole : whole / static_cast<Wide>(divided);
  }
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

template <class Visit>
TUTTI_INLINE decltype(auto) with_model_float(DataType type, Visit&& visit) {
  if (type == DataType::f16) return visit(Element<DataType::f16, uint16_t, float>{});
  if (type == DataType::bf16) return visit(Element<DataType::bf16, uint16_t, float>{});
  return visit(Element<DataType::f32, float>{});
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

// The largest finite value of a floating-point element.
template <class E>
TUTTI_INLINE constexpr typename E::Wide largest() {
  using T = DataType;
  if constexpr (E::kType == T::f8e4m3) return 448;
  if constexpr (E::kType == T::f8e5m2) return 57344;
  if constexpr (E::kType == T::f16) return 65504;
  if constexpr (E::kType == T::bf16) return 0x1.fep127F;
  return std::numeric_limits<typename E::Wide>::max();
}

// A sum that overflows is computed again, with each term multiplied by this factor.
inline constexpr float kHeadroom = 0x1p-32F;

// Returns the average `plain` unless it overflowed, and then recovers the value from `reduced`: the
// same average with each term multiplied by kHeadroom. V is E::Wide or a vector of them.
template <class E, class V>
TUTTI_INLINE V finite_average(V plain, V reduced) {
  using Wide = typename E::Wide;
  constexpr Wide kTop = largest<E>();
  constexpr Wide kInfinity = std::numeric_limits<Wide>::infinity();
  V again = reduced / Wide{kHeadroom};
  // Rounding can carry an average of finite values just past the largest finite value.
  again = ((again > kTop) & (reduced < kInfinity)) ? V{} + kTop : again;
  again = ((again < -kTop) & (reduced > -kInfinity)) ? V{} - kTop : again;
  return ((plain > kTop) | (plain < -kTop)) ? again : plain;
}

// The one division of an average of integers. It truncates, in a type that holds any divisor.
template <class Wide>
TUTTI_INLINE Wide divide(Wide sum, uint32_t divisor) {
  using Integer = std::conditional_t<std::is_signed_v<Wide>, int32_t, uint32_t>;
  using Divisor = std::conditional_t<(sizeof(Wide) < 4), Integer, Wide>;
  return static_cast<Wide>(sum / static_cast<Divisor>(divisor));
}

}  // namespace tutti
