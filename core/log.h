#pragma once

#include <cstdio>
#include <string>
#include <utility>

#include <fmt/format.h>

#include "core/threads.h"

namespace tutti {

// `debug` also synchronises and checks after every kernel launch, if it comes from TUTTI_LOG.
enum class LogLevel { off, warn, info, debug };

// Writes whole lines to standard error.
struct Log {
  LogLevel level = LogLevel::warn;
  int rank = 0;

  template <class... Args>
  void operator()(LogLevel at, fmt::format_string<Args...> format, Args&&... args) const {
    if (at > level) return;
    const std::string line =
        fmt::format("tutti[{}]: {}{}\n", rank, at == LogLevel::warn ? "warning: " : "",
                    fmt::format(format, std::forward<Args>(args)...));
    const QuietWrites quiet;
    (void)std::fputs(line.c_str(), stderr);
  }
};

}  // namespace tutti
