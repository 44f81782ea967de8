#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>  // fmt::join, from fmt 11 on.
#include <tutti/error.h>

namespace tutti {

// Kept out of line, so that the checks on a call's path stay short.
template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorCode code, fmt::format_string<Args...> format,
                                                 Args&&... args) {
  throw Error(code, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void throw_invalid(fmt::format_string<Args...> format, Args&&... args) {
  fail(ErrorCode::invalid_argument, format, std::forward<Args>(args)...);
}

// Throws a `system` error from errno. `action` completes "cannot ...".
[[noreturn]] void fail_errno(std::string_view action);

// Passes a system call's result through, or throws if it is negative.
template <class Result>
Result checked(Result result, std::string_view action) {
  if (result < 0) fail_errno(action);
  return result;
}

// The soft limit on a resource, as ulimit prints it.
std::string describe_limit(int resource, size_t unit = 1);

// `what()` without the library's prefix, to pass on or wrap.
std::string message_of(const Error& error);

// The exception being handled, as an Error.
Error current_error();

// "rank 3", or "ranks 0-2, 4-7". The ranks are ascending.
std::string describe_ranks(std::span<const int> ranks);

// Untrusted text in quotes, with control characters escaped.
std::string in_quotes(std::string_view text);

}  // namespace tutti
