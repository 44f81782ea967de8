#include "core/error.h"

#include <sys/resource.h>

#include <array>
#include <cerrno>
#include <new>
#include <system_error>

#include <fmt/format.h>

namespace tutti {
namespace {
constexpr std::string_view kPrefix = "tutti: ";

std::string limits_behind(int error) {
  switch (error) {
    case EFBIG:
      return fmt::format(" (raise ulimit -f, which is {})", describe_limit(RLIMIT_FSIZE, 1024));
    case EMFILE:
    case ETOOMANYREFS:
      return fmt::format(" (raise ulimit -n, which is {})", describe_limit(RLIMIT_NOFILE));
    case ENFILE:
      return " (raise sysctl fs.file-max)";
    case ENOMEM:
      return fmt::format(
          " (the limits are ulimit -v, which is {}, sysctl vm.max_map_count, and free memory)",
          describe_limit(RLIMIT_AS, 1024));
    default:
      return {};
  }
}

}  // namespace

const char* name(ErrorCode code) noexcept {
  static constexpr std::array kNames{"invalid_argument", "mismatch", "peer_lost", "timeout",
                                     "aborted",          "system",   "cuda",      "unsupported"};
  const auto index = static_cast<size_t>(code);
  return index < kNames.size() ? kNames[index] : "?";
}

Error::Error(ErrorCode code, const std::string& message, std::vector<int> ranks)
    : Error(code, message, ranks, ranks) {}

Error::Error(ErrorCode code, const std::string& message, std::vector<int> ranks,
             std::vector<int> job_ranks)
    : std::runtime_error(std::string(kPrefix) + message),
      code_(code),
      ranks_(std::move(ranks)),
      job_ranks_(std::move(job_ranks)) {}

std::string describe_limit(int resource, size_t unit) {
  rlimit limit{};
  getrlimit(static_cast<decltype(RLIMIT_AS)>(resource), &limit);
  return limit.rlim_cur == RLIM_INFINITY ? "unlimited" : std::to_string(limit.rlim_cur / unit);
}

void fail_errno(std::string_view action) {
  const int number = errno;
  fail(ErrorCode::system, "cannot {}: {}{}", action, std::generic_category().message(number),
       limits_behind(number));
}

std::string message_of(const Error& error) { return error.what() + kPrefix.size(); }

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {ErrorCode::system, "out of memory" + limits_behind(ENOMEM)};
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
