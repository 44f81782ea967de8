#include "tests/support/reference.h"

#include <bit>

#include "benchmarks/small_floats.h"

namespace tutti::test {
namespace {

bool is_floating(DataType type) { return type >= DataType::f8e4m3 && type <= DataType::f64; }

uint64_t scramble(uint64_t value) {
  for (int round = 0; round < 2; ++round) value = (value ^ value >> 32) * 0xd6e8feb86659fd93ULL;
  return value ^ value >> 32;
}

template <class Real>
Real reduce_reals(DataType type, Op op, std::span<const uint64_t> terms, size_t divisor) {
  auto total = static_cast<Real>(decode(type, terms[0]));
  for (const uint64_t term : terms.subspan(1)) {
    const auto next = static_cast<Real>(decode(type, term));
    if (op == Op::sum || op == Op::avg)
      total += next;
    else if (op == Op::product)
      total *= next;
    else if (std::isnan(next) || (op == Op::min ? next < total : next > total))
      total = next;
  }
  if (op != Op::avg) return total;
  if (!std::isinf(total)) return total / static_cast<Real>(divisor);
  // The sum may only have overflowed. A power of two changes no rounding.
  total = 0;
  for (const uint64_t term : terms) total += static_cast<Real>(decode(type, term)) / 1024;
  return total / static_cast<Real>(divisor) * 1024;
}

uint64_t reduce_integers(DataType type, Op op, std::span<const uint64_t> terms, size_t divisor) {
  const bool is_signed = type == DataType::i8 || type == DataType::i16 || type == DataType::i32 ||
                         type == DataType::i64;
  const size_t unused = 64 - 8 * size_of(type);
  const auto extend = [&](uint64_t bits) { return static_cast<int64_t>(bits << unused) >> unused; };
  const auto less = [&](uint64_t a, uint64_t b) {
    return is_signed ? extend(a) < extend(b) : a < b;
  };
  uint64_t total = terms[0];
  for (const uint64_t next : terms.subspan(1)) {
    switch (op) {
      case Op::product:
        total *= next;
        break;
      case Op::min:
        total = less(next, total) ? next : total;
        break;
      case Op::max:
        total = less(total, next) ? next : total;
        break;
      case Op::bit_and:
        total &= next;
        break;
      case Op::bit_or:
        total |= next;
        break;
      case Op::bit_xor:
        total ^= next;
        break;
      default:
        total += next;
    }
  }
  if (type == DataType::boolean) return total != 0 ? 1 : 0;
  total = total << unused >> unused;
  if (op == Op::avg)
    total = is_signed ? extend(total) / static_cast<int64_t>(divisor) : total / divisor;
  return total << unused >> unused;
}

}  // namespace

std::vector<DataType> all_types() {
  std::vector<DataType> types;
  for (int i = 0; i <= static_cast<int>(DataType::boolean); ++i)
    types.push_back(static_cast<DataType>(i));
  return types;
}

std::vector<Op> ops_for(DataType type) {
  std::vector ops{Op::sum, Op::product, Op::min, Op::max};
  if (type != DataType::boolean) ops.push_back(Op::avg);
  if (!is_floating(type)) ops.insert(ops.end(), {Op::bit_and, Op::bit_or, Op::bit_xor});
  return ops;
}

uint64_t encode(DataType type, double value) {
  if (type == DataType::f64) return std::bit_cast<uint64_t>(value);
  if (type == DataType::f32) return std::bit_cast<uint32_t>(static_cast<float>(value));
  return is_floating(type) ? bench::SmallFloat::of(type).encode(value)
                           : static_cast<uint64_t>(value);
}

double decode(DataType type, uint64_t bits) {
  if (type == DataType::f64) return std::bit_cast<double>(bits);
  if (type == DataType::f32) return std::bit_cast<float>(static_cast<uint32_t>(bits));
  return is_floating(type) ? bench::SmallFloat::of(type).decode(static_cast<uint32_t>(bits))
                           : static_cast<double>(bits);
}

uint64_t reference_reduce(DataType type, Op op, std::span<const uint64_t> terms, size_t divisor) {
  if (!is_floating(type)) return reduce_integers(type, op, terms, divisor);
  return encode(type, type == DataType::f64 ? reduce_reals<double>(type, op, terms, divisor)
                                            : reduce_reals<float>(type, op, terms, divisor));
}

uint64_t reference_scale(DataType type, uint64_t bits, double factor) {
  const double value = decode(type, bits);
  return encode(type, type == DataType::f64
                          ? value * factor
                          : static_cast<float>(value) * static_cast<float>(factor));
}

uint64_t sample(DataType type, Op op, bool exact_values, uint64_t place, int source, int sources) {
  const uint64_t random = scramble(scramble(place) + source);
  if (type == DataType::boolean) return random % 4 != 0 ? scramble(place) % 2 : random / 4 % 2;
  if (!is_floating(type))
    return (op == Op::product ? random | 1 : random) & UINT64_MAX >> (64 - 8 * size_of(type));
  if (!exact_values)
    return encode(
        type, (random % 2 == 0 ? 1 : -1) * (0.25 + static_cast<double>(random >> 11) * 0x1p-52));
  if (op == Op::min || op == Op::max) return encode(type, static_cast<double>(random % 16) - 7.5);
  // Only two sources contribute at each place, so that even 8-bit floats hold every partial result.
  const bool counts = (scramble(place) + source) % sources < 2;
  return encode(type, counts ? static_cast<double>(1 + random % 2) : op == Op::product ? 1 : 0);
}

}  // namespace tutti::test
