#include "core/error.h"

#include <array>
#include <cerrno>
#include <system_error>

#include <fmt/format.h>

namespace tutti {
namespace {
constexpr std::string_view kPrefix = "tutti: ";
}

const char* name(ErrorCode code) noexcept {
  static constexpr std::array kNames{"invalid_argument", "mismatch", "peer_lost", "timeout",
                                     "aborted",          "system",   "cuda",      "unsupported"};
  const auto index = static_cast<size_t>(code);
  return index < kNames.size() ? kNames[index] : "?";
}

Error::Error(ErrorCode code, const std::string& message, std::vector<int> ranks)
    : std::runtime_error(std::string(kPrefix) + message), code_(code), ranks_(std::move(ranks)) {}

void fail_errno(std::string_view action) {
  const int number = errno;
  fail(ErrorCode::system, "cannot {}: {}{}", action, std::generic_category().message(number),
       number == EMFILE ? " (raise ulimit -n)" : "");
}

std::string message_of(const Error& error) { return error.what() + kPrefix.size(); }

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::exception& error) {
    return {ErrorCode::system, error.what()};
  } catch (...) {
    return {ErrorCode::system, "an unknown exception"};
  }
}

std::string describe_ranks(std::span<const int> ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t first = 0; first < ranks.size();) {
    size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += fmt::format("{}{}", first ? ", " : "", ranks[first]);
    if (last > first) text += fmt::format("-{}", ranks[last]);
    first = last + 1;
  }
  return text;
}

std::string in_quotes(std::string_view text) {
  std::string result = "\"";
  for (const unsigned char c : text) {
    result +=
        c < 0x20 || c == 0x7f ? fmt::format("\\x{:02x}", c) : std::string(1, static_cast<char>(c));
  }
  return result + '"';
}

}  // namespace tutti
