#include "bindings/python/arguments.h"

#include <cmath>
#include <limits>

#include "bindings/python/errors.h"

namespace tutti::python {
namespace {

// Longer than any timeout that the library keeps, and far from overflow.
constexpr double kMaxSeconds = 1e9;

bool is_given(nb::handle value) { return value.is_valid() && !value.is_none(); }

[[noreturn]] void refuse_type(nb::handle value, std::string_view name, std::string_view wanted) {
  throw_invalid("{} must be {}, not {}", name, wanted, class_name(value));
}

int64_t to_integer(nb::handle value, std::string_view name, int64_t least, int64_t most) {
  int overflow = 0;
  const int64_t number =
      guarded([&] { return PyLong_AsLongLongAndOverflow(value.ptr(), &overflow); });
  if (number == -1 && PyErr_Occurred() != nullptr) {
    reason_of(nb::python_error());
    refuse_type(value, name, "an integer");
  }
  if (overflow != 0) throw_invalid("{} is out of range", name);
  if (number < least || number > most) throw_invalid("{} is out of range ({})", name, number);
  return number;
}

double to_double(nb::handle value, std::string_view name, std::string_view wanted) {
  const double number = guarded([&] { return PyFloat_AsDouble(value.ptr()); });
  if (number == -1 && PyErr_Occurred() != nullptr) {
    reason_of(nb::python_error());
    refuse_type(value, name, wanted);
  }
  return number;
}

bool to_bool(nb::handle value, std::string_view name) {
  if (!PyBool_Check(value.ptr())) refuse_type(value, name, "True or False");
  return value.ptr() == Py_True;
}

milliseconds to_duration(nb::handle value, std::string_view name) {
  const bool is_number = PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr());
  const nb::object total_seconds =
      is_number ? nb::object() : find_attribute(value, "total_seconds");
  const double seconds = to_double(total_seconds ? call_python(total_seconds) : nb::borrow(value),
                                   name, "seconds or a timedelta");
  // To the library, zero means the default.
  if (!(seconds > 0)) throw_invalid("{} is {} seconds, but must be more than 0", name, seconds);
  return milliseconds(static_cast<int64_t>(std::ceil(std::min(seconds, kMaxSeconds) * 1000)));
}

std::string_view to_text(nb::handle value, std::string_view name) {
  if (!PyUnicode_Check(value.ptr())) refuse_type(value, name, "a string");
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  if (text == nullptr) throw_invalid("{} is not text: {}", name, reason_of(nb::python_error()));
  return {text, static_cast<size_t>(size)};
}

std::string to_path(nb::handle value, std::string_view name) {
  PyObject* path = nullptr;
  if (guarded([&] { return PyUnicode_FSConverter(value.ptr(), &path); }) == 0)
    throw_invalid("{} is not a path: {}", name, reason_of(nb::python_error()));
  return nb::steal<nb::bytes>(path).c_str();
}

Op to_op(nb::handle value) {
  const std::string_view text = to_text(value, "op");
  constexpr std::array kOps{Op::sum, Op::avg,     Op::product, Op::min,
                            Op::max, Op::bit_and, Op::bit_or,  Op::bit_xor};
  for (const Op op : kOps) {
    if (text == name(op)) return op;
  }
  std::vector<std::string_view> names;
  names.reserve(kOps.size());
  for (const Op op : kOps) names.emplace_back(name(op));
  throw_invalid("op is {}; give one of {}", in_quotes(text), fmt::join(names, ", "));
}

Compression to_compression(nb::handle value) {
  const std::string_view text = to_text(value, "compression");
  for (const Compression format : {Compression::none, Compression::bf16, Compression::int8}) {
    if (text == name(format)) return format;
  }
  throw_invalid("compression is {}; give one of none, bf16, int8", in_quotes(text));
}

// The integer in a stream object of cuda.core, PyTorch or CuPy.
nb::object handle_of_stream(nb::handle stream, std::string_view name) {
  if (PyIndex_Check(stream.ptr()) != 0 && !PyBool_Check(stream.ptr())) return nb::borrow(stream);
  if (const nb::object protocol = find_attribute(stream, "__cuda_stream__")) {
    // In the protocol's first draft it was a property.
    const nb::tuple pair =
        to_tuple(PyCallable_Check(protocol.ptr()) != 0 ? call_python(protocol) : protocol,
                 "the result of __cuda_stream__");
    if (pair.size() != 2 || to_int(pair[0], "the version of __cuda_stream__") != 0)
      throw_invalid("{}.__cuda_stream__ must give (0, handle), not {}", name, text_of(pair));
    return nb::borrow(pair[1]);
  }
  for (const char* attribute : {"cuda_stream", "ptr"}) {
    if (nb::object handle = find_attribute(stream, attribute)) return handle;
  }
  refuse_type(stream, name, "an integer, or have __cuda_stream__, cuda_stream or ptr");
}

}  // namespace

int to_int(nb::handle value, std::string_view name) {
  using Limits = std::numeric_limits<int>;
  return static_cast<int>(to_integer(value, name, Limits::min(), Limits::max()));
}

size_t to_size(nb::handle value, std::string_view name) {
  return to_integer(value, name, 0, std::numeric_limits<int64_t>::max());
}

float to_float(nb::handle value, std::string_view name) {
  return static_cast<float>(to_double(value, name, "a number"));
}

std::string to_string(nb::handle value, std::string_view name) {
  const std::string_view text = to_text(value, name);
  if (text.find('\0') != std::string_view::npos) throw_invalid("{} holds a null character", name);
  return std::string(text);
}

nb::tuple to_tuple(nb::handle values, std::string_view name) {
  PyObject* items = guarded([&] { return PySequence_Tuple(values.ptr()); });
  if (items == nullptr)
    throw_invalid("{} cannot be iterated: {}", name, reason_of(nb::python_error()));
  return nb::steal<nb::tuple>(items);
}

std::vector<int> to_ints(nb::handle values, std::string_view name) {
  const std::string entry = fmt::format("an entry of {}", name);
  std::vector<int> numbers;
  for (const nb::handle value : to_tuple(values, name)) numbers.push_back(to_int(value, entry));
  return numbers;
}

StreamView to_stream(nb::handle value, std::string_view name) {
  if (!is_given(value)) return {};
  return reinterpret_cast<CUstream_st*>(to_size(handle_of_stream(value, name), name));
}

Config to_config(nb::handle config) {
  Config result;
  if (config.is_none()) return result;
  if (!nb::isinstance(config, nb::module_::import_("tutti._config").attr("Config")))
    refuse_type(config, "config", "a tutti.Config");
  const auto read = [&](const char* name, auto& member, auto convert) {
    if (const nb::object value = find_attribute(config, name); is_given(value))
      member = convert(value, name);
  };
  read("timeout", result.timeout, to_duration);
  read("silence", result.silence, to_duration);
  read("reproducible", result.reproducible, to_bool);
  read("transport", result.transport, to_string);
  read("route", result.route, to_string);
  read("algorithm", result.algorithm, to_string);
  read("interface", result.interface, to_string);
  read("ports", result.ports, to_string);
  read("secret", result.secret, to_string);
  read("tls", result.tls, to_bool);
  read("log", result.log, to_string);
  read("trace", result.trace, to_path);
  read("tuning", result.tuning, to_path);
  read("max_blocks", result.max_blocks, to_int);
  read("max_scratch_bytes", result.max_scratch_bytes, to_size);
  return result;
}

Options to_options(const Keywords& keywords) {
  Options options;
  if (keywords.op) options.op = to_op(keywords.op);
  if (is_given(keywords.scale)) options.scale = to_double(keywords.scale, "scale", "a number");
  if (is_given(keywords.compression)) options.compression = to_compression(keywords.compression);
  options.stream = to_stream(keywords.stream, "stream");
  options.async = to_bool(keywords.async_op, "async_op");
  if (is_given(keywords.timeout)) options.timeout = to_duration(keywords.timeout, "timeout");
  return options;
}

}  // namespace tutti::python
