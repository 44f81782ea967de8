#pragma once

// The keys with which ranks authenticate their connections.

#include <array>
#include <string_view>

namespace tutti {

// A 256-bit secret, or a value derived from one to prove that the sender knows it.
struct Key {
  std::array<unsigned char, 32> bytes{};

  static Key random();
  // HMAC-SHA256 of `purpose` under this key. The result reveals nothing about this key.
  Key derive(std::string_view purpose) const;
  // Compares in constant time, so that timing does not reveal where two keys differ.
  bool operator==(const Key& other) const;
};

}  // namespace tutti
