#pragma once

// The 8- and 16-bit float formats, written from their definitions. This shares no code with the
// library, so it can serve as the reference in checks.

#include <algorithm>
#include <cmath>
#include <cstdint>

#include <tutti/types.h>

namespace tutti::bench {

struct SmallFloat {
  int exponent_bits;
  int fraction_bits;
  bool has_infinity = true;  // If false, only the top code is NaN, and overflow saturates.

  static constexpr SmallFloat of(DataType type) {
    return type == DataType::f8e4m3   ? SmallFloat{4, 3, false}
           : type == DataType::f8e5m2 ? SmallFloat{5, 2}
           : type == DataType::f16    ? SmallFloat{5, 10}
                                      : SmallFloat{8, 7};
  }

  uint32_t sign() const { return 1U << (exponent_bits + fraction_bits); }
  int least_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  uint32_t largest() const {
    return has_infinity ? sign() - (1U << fraction_bits) - 1 : sign() - 2;
  }

  double decode(uint32_t bits) const {
    const uint32_t code = bits & (sign() - 1);
    const int field = static_cast<int>(code >> fraction_bits);
    const uint32_t significand =
        (code & ((1U << fraction_bits) - 1)) | (field > 0 ? 1U << fraction_bits : 0);
    const double magnitude =
        code <= largest()
            ? std::ldexp(significand, std::max(field - 1, 0) + least_exponent() - fraction_bits)
        : has_infinity && code == largest() + 1 ? INFINITY
                                                : NAN;
    return (bits & sign()) != 0 ? -magnitude : magnitude;
  }

  // Rounds to nearest, ties to even.
  uint32_t encode(double value) const {
    if (std::isnan(value)) return sign() - 1;
    const double magnitude = std::min(std::abs(value), 1e300);
    const int exponent =
        magnitude == 0 ? least_exponent() : std::max(std::ilogb(magnitude), least_exponent());
    const auto code =
        static_cast<uint32_t>(((exponent - least_exponent()) << fraction_bits) +
                              std::nearbyint(std::ldexp(magnitude, fraction_bits - exponent)));
    return (std::signbit(value) ? sign() : 0) | std::min(code, largest() + (has_infinity ? 1 : 0));
  }
};

}  // namespace tutti::bench
