#pragma once

#include <cstdint>
#include <random>

namespace tutti {

// Adds `value` to a running hash. For a fixed value it is a bijection, so two hashes that differ
// stay different.
constexpr uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15ULL;
  return hash ^ hash >> 29;
}

inline uint64_t random_word() {
  std::random_device device;
  return uint64_t{device()} << 32 | device();
}

}  // namespace tutti
