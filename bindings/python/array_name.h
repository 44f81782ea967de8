#pragma once

#include <optional>
#include <string>
#include <string_view>

#include <fmt/format.h>

namespace tutti::python {

// How a refusal names an array: "out", or "arrays[3]". It is formatted only then.
struct ArrayName {
  ArrayName(const char* argument, std::optional<size_t> index = {})
      : argument(argument), index(index) {}

  const char* argument;
  std::optional<size_t> index;
};

}  // namespace tutti::python

template <>
struct fmt::formatter<tutti::python::ArrayName> : fmt::formatter<std::string_view> {
  auto format(const tutti::python::ArrayName& name, fmt::format_context& context) const {
    if (!name.index) return fmt::format_to(context.out(), "{}", name.argument);
    return fmt::format_to(context.out(), "{}[{}]", name.argument, *name.index);
  }
};
