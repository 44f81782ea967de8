#pragma once

#include <cstdint>

namespace tutti {

// Adds `value` to a running hash. For a fixed value it is a bijection, so two hashes that differ
// stay different.
constexpr uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15ULL;
  return hash ^ hash >> 29;
}

uint64_t random_word();

}  // namespace tutti
