#pragma once

// Python's arguments, other than arrays, as the library's. Each refusal names its argument.

#include <string>
#include <string_view>
#include <vector>

#include <tutti/config.h>
#include <tutti/options.h>

#include "bindings/python/interpreter.h"

namespace tutti::python {

int to_int(nb::handle value, std::string_view name);
size_t to_size(nb::handle value, std::string_view name);
float to_float(nb::handle value, std::string_view name);
std::string to_string(nb::handle value, std::string_view name);
// The items of any iterable.
nb::tuple to_tuple(nb::handle values, std::string_view name);
std::vector<int> to_ints(nb::handle values, std::string_view name);
StreamView to_stream(nb::handle value, std::string_view name);
Config to_config(nb::handle config);

// A call's keyword arguments. Those that it does not have are null.
struct Keywords {
  nb::handle stream;
  nb::handle async_op;
  nb::handle timeout;
  nb::handle op{};
  nb::handle scale{};
  nb::handle compression{};
};
Options to_options(const Keywords& keywords);

}  // namespace tutti::python
