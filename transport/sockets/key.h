#pragma once

#include <array>
#include <string_view>

namespace tutti {

// 256 secret bits, or a proof of having them.
struct Key {
  std::array<unsigned char, 32> bytes{};

  static Key random();
  // A key of its own for `purpose`. It tells nothing about this one.
  Key derive(std::string_view purpose) const;
  // Takes the same time wherever the two differ.
  bool operator==(const Key& other) const;
};

}  // namespace tutti
