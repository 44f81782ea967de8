#include "bindings/python/element.h"

#include <bit>

#include "bindings/python/errors.h"

namespace tutti::python {
namespace {

Element by_size(size_t bytes, DataType one, DataType two, DataType four, DataType eight) {
  switch (bytes) {
    case 1:
      return {one};
    case 2:
      return {two};
    case 4:
      return {four};
    case 8:
      return {eight};
    default:
      return Element::opaque(bytes);
  }
}

// In a struct's format, names of fields stand between colons.
bool holds_objects(std::string_view format) {
  bool in_name = false;
  for (const char letter : format) {
    if (letter == ':') in_name = !in_name;
    if (letter == 'O' && !in_name) return true;
  }
  return false;
}

}  // namespace

Element Element::signed_integer(size_t bytes) {
  return by_size(bytes, DataType::i8, DataType::i16, DataType::i32, DataType::i64);
}

Element Element::unsigned_integer(size_t bytes) {
  return by_size(bytes, DataType::u8, DataType::u16, DataType::u32, DataType::u64);
}

Element Element::real(size_t bytes) {
  if (bytes == 1) return opaque(bytes);
  return by_size(bytes, {}, DataType::f16, DataType::f32, DataType::f64);
}

Element Element::complex_number(size_t bytes) {
  const Element part = real(bytes / 2);
  if (part.kind == Kind::opaque) return opaque(bytes);
  return {part.type, Kind::complex, 2};
}

void refuse_objects(const ArrayName& name) {
  throw_invalid("{} holds Python objects, which mean nothing in another process", name);
}

void refuse_byte_order(const ArrayName& name) {
  throw_invalid("{} is byte-swapped; convert it to this machine's byte order", name);
}

Element element_of_format(std::string_view format, size_t bytes, const ArrayName& name) {
  constexpr std::string_view kSwapped = std::endian::native == std::endian::little ? ">!" : "<";
  if (format.size() > 1 && std::string_view("@=<>!^").find(format[0]) != std::string_view::npos) {
    if (bytes > 1 && kSwapped.find(format[0]) != std::string_view::npos) refuse_byte_order(name);
    format.remove_prefix(1);
  }
  switch (format.size() == 1 ? format[0] : '\0') {
    case 'b':
    case 'h':
    case 'i':
    case 'l':
    case 'q':
    case 'n':
      return Element::signed_integer(bytes);
    case 'B':
    case 'H':
    case 'I':
    case 'L':
    case 'Q':
    case 'N':
      return Element::unsigned_integer(bytes);
    case 'e':
    case 'f':
    case 'd':
      return Element::real(bytes);
    case '?':
      return {DataType::boolean};
    default:
      if (format == "Ze" || format == "Zf" || format == "Zd") return Element::complex_number(bytes);
      if (holds_objects(format)) refuse_objects(name);
      return Element::opaque(bytes);
  }
}

Element element_of_dlpack(nb::dlpack::dtype dtype, const ArrayName& name) {
  using Code = nb::dlpack::dtype_code;
  const size_t bits = size_t{dtype.bits} * dtype.lanes;
  if (bits % 8 != 0) throw_invalid("{} has elements of {} bits; view it as bytes", name, bits);
  const size_t bytes = bits / 8;
  const auto exactly = [&](DataType type) {
    return size_of(type) == bytes ? Element{type} : Element::opaque(bytes);
  };
  if (dtype.lanes != 1) return Element::opaque(bytes);
  switch (static_cast<Code>(dtype.code)) {
    case Code::Int:
      return Element::signed_integer(bytes);
    case Code::UInt:
      return Element::unsigned_integer(bytes);
    case Code::Float:
      return Element::real(bytes);
    case Code::Complex:
      return Element::complex_number(bytes);
    case Code::Bool:
      return exactly(DataType::boolean);
    case Code::Bfloat:
      return exactly(DataType::bf16);
    case Code::Float8_E4M3FN:
      return exactly(DataType::f8e4m3);
    case Code::Float8_E5M2:
      return exactly(DataType::f8e5m2);
    default:
      return Element::opaque(bytes);
  }
}

}  // namespace tutti::python
