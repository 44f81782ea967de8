// Errors and the version.

#include "status.h"
#include "threads.h"

#include <tutti/export.h>

#include <array>
#include <cstdio>
#include <mutex>

namespace tutti::nccl {
namespace {

// One for the process, since a program may call ncclGetLastError from another thread, such as its
// watchdog.
struct LastError {
  std::mutex mutex;
  std::string text;
};
LastError& last_error = *new LastError;  // Outlives the program's own destructors.

ncclResult_t result_of(ErrorCode code) {
  switch (code) {
    case ErrorCode::invalid_argument:
      return ncclInvalidArgument;
    case ErrorCode::mismatch:
    case ErrorCode::unsupported:
      return ncclInvalidUsage;
    case ErrorCode::system:
      return ncclSystemError;
    case ErrorCode::cuda:
      return ncclUnhandledCudaError;
    default:
      return ncclRemoteError;
  }
}

}  // namespace

ncclResult_t record_failure() noexcept {
  try {
    throw;
  } catch (const std::exception& failure) {
    const std::lock_guard lock(last_error.mutex);
    // Print the message, because most programs print only the result code.
    if (last_error.text != failure.what())
      std::ignore = std::fprintf(stderr, "%s\n", failure.what());
    last_error.text = failure.what();
    const auto* error = dynamic_cast<const Error*>(&failure);
    return error != nullptr ? result_of(error->code()) : ncclSystemError;
  }
}

int report_unsupported(const char* function) noexcept {
  return guarded([&] {
    throw Error(ErrorCode::unsupported, std::string("libtutti-nccl does not have ") + function);
  });
}

}  // namespace tutti::nccl

using namespace tutti::nccl;

extern "C" {

// When libtutti finds this symbol, it turns off its `nccl` route, which would call back into here.
TUTTI_API void tutti_stands_in_for_nccl() {}

ncclResult_t ncclGetVersion(int* version) {
  return guarded([&] { required(version, "version") = NCCL_VERSION(2, 32, 3); });
}

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr std::array texts{"success",
                             "CUDA failed (see ncclGetLastError)",
                             "the system refused something (see ncclGetLastError)",
                             "internal error",
                             "an argument is invalid (see ncclGetLastError)",
                             "the ranks disagree, or tutti cannot do that (see ncclGetLastError)",
                             "a rank died, was late or aborted (see ncclGetLastError)",
                             "in progress"};
  return static_cast<size_t>(result) < texts.size() ? texts[result] : "unknown result";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  std::string& copy = per_thread<std::string>();
  const std::lock_guard lock(last_error.mutex);
  copy = last_error.text;
  return copy.c_str();
}

// tutti reads TUTTI_LOG at each connect, so there is nothing to reset.
TUTTI_API void ncclResetDebugInitInternal() {}
void ncclResetDebugInit() {}

}  // extern "C"
