#pragma once

// The type of an array's elements, from each of the ways in which Python names one.

#include <string_view>

#include <tutti/types.h>

#include "bindings/python/array_name.h"
#include "bindings/python/dlpack.h"

namespace tutti::python {

struct Element {
  enum class Kind : uint8_t {
    number,
    complex,  // Two floats.
    opaque,   // Bytes, which calls move but do not reduce, as with plain structs in C++.
  };

  DataType type = DataType::u8;
  Kind kind = Kind::number;
  size_t units = 1;  // How many of `type` make one element.

  // By their size in bytes. A size that the library lacks is opaque.
  static Element signed_integer(size_t bytes);
  static Element unsigned_integer(size_t bytes);
  static Element real(size_t bytes);
  static Element complex_number(size_t bytes);
  static Element opaque(size_t bytes) { return {DataType::u8, Kind::opaque, bytes}; }
  bool operator==(const Element&) const = default;
};

// Each refuses what cannot be sent.
Element element_of_format(std::string_view format, size_t bytes, const ArrayName& name);
Element element_of_dlpack(nanobind::dlpack::dtype dtype, const ArrayName& name);

[[noreturn]] void refuse_objects(const ArrayName& name);
[[noreturn]] void refuse_byte_order(const ArrayName& name);

}  // namespace tutti::python
