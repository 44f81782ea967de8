#include <tutti/cuda/check.h>

#include <strings.h>

#include <filesystem>

#include "core/settings.h"
#include "cuda/runtime/driver.h"

namespace tutti::cuda {

std::string StatusTraits<CUresult>::describe(CUresult status) {
  const char* name = nullptr;
  const char* text = nullptr;
  driver().cuGetErrorName(status, &name);
  driver().cuGetErrorString(status, &text);
  return name != nullptr && text != nullptr
             ? fmt::format("{}: {}", name, text)
             : fmt::format("driver error {}", static_cast<int>(status));
}

void detail::raise(const CallSite& site, const std::string& reason, const std::string& context) {
  fail(ErrorCode::cuda, "{} failed at {}:{}: {}{}", site.call,
       std::filesystem::path(site.file).filename().string(), site.line, reason,
       context.empty() ? "" : " (" + context + ")");
}

bool detail::waits_for_launches() {
  static const bool debug = strcasecmp(variable("TUTTI_LOG").value_or("").c_str(), "debug") == 0;
  return debug;
}

}  // namespace tutti::cuda
