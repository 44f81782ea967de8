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

Element signed_integer(size_t bytes) {
  return by_size(bytes, DataType::i8, DataType::i16, DataType::i32, DataType::i64);
}

Element unsigned_integer(size_t bytes) {
  return by_size(bytes, DataType::u8, DataType::u16, DataType::u32, DataType::u64);
}

Element real(size_t bytes) {
  if (bytes == 1) return Element::opaque(bytes);
  return by_size(bytes, {}, DataType::f16, DataType::f32, DataType::f64);
}

Element complex(size_t bytes) {
  const Element part = real(bytes / 2);
  if (part.kind == Element::Kind::opaque) return Element::opaque(bytes);
  return {part.type, Element::Kind::complex, 2};
}

[[noreturn]] void refuse_objects(const ArrayName& name) {
  throw_invalid("{} holds Python objects, which mean nothing in another process", name);
}

[[noreturn]] void refuse_byte_order(const ArrayName& name) {
  throw_invalid("{} is byte-swapped; convert it to this machine's byte order", name);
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
      return signed_integer(bytes);
    case 'B':
    case 'H':
    case 'I':
    case 'L':
    case 'Q':
    case 'N':
      return unsigned_integer(bytes);
    case 'e':
    case 'f':
    case 'd':
      return real(bytes);
    case '?':
      return {DataType::boolean};
    default:
      if (format == "Ze" || format == "Zf" || format == "Zd") return complex(bytes);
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
      return signed_integer(bytes);
    case Code::UInt:
      return unsigned_integer(bytes);
    case Code::Float:
      return real(bytes);
    case Code::Complex:
      return complex(bytes);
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

Element element_of_numpy(nb::handle dtype, size_t bytes, const ArrayName& name) {
  if (nb::cast<bool>(dtype.attr("hasobject"))) refuse_objects(name);
  if (!nb::cast<bool>(dtype.attr("isnative"))) refuse_byte_order(name);
  // The package ml_dtypes defines these. Asking for `dtype.name` would take microseconds.
  const auto scalar = nb::cast<nb::str>(dtype.attr("type").attr("__name__"));
  const std::string_view scalar_name = scalar.c_str();
  if (scalar_name == "bfloat16") return {DataType::bf16};
  if (scalar_name == "float8_e4m3fn") return {DataType::f8e4m3};
  if (scalar_name == "float8_e5m2") return {DataType::f8e5m2};
  return Element::opaque(bytes);
}

}  // namespace tutti::python
