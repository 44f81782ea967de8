#pragma once

#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

#include <tutti/error.h>

namespace tutti::nccl {

// Call in a catch block. Saves the exception's message for ncclGetLastError, and returns its code.
ncclResult_t record_failure() noexcept;

// Records that this library lacks `function`, and returns ncclInvalidUsage.
int report_unsupported(const char* function) noexcept;

// Runs `body` and turns any exception into a result code, since none may reach a C caller.
template <class Body>
ncclResult_t guarded(Body body) noexcept {
  try {
    body();
    return ncclSuccess;
  } catch (...) {
    return record_failure();
  }
}

[[noreturn]] inline void throw_invalid(const std::string& message) {
  throw Error(ErrorCode::invalid_argument, message);
}

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) throw_invalid(std::string(name) + " is null");
  return *pointer;
}

}  // namespace tutti::nccl
