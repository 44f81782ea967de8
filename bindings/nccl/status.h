#pragma once

#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

#include <tutti/error.h>

namespace tutti::nccl {

// Keeps the exception being handled for ncclGetLastError, and returns its code.
ncclResult_t record_failure() noexcept;

// The same, for a function that this library lacks.
int report_unsupported(const char* function) noexcept;

// No exception may reach a C caller.
template <class Body>
ncclResult_t guarded(Body body) noexcept {
  try {
    body();
    return ncclSuccess;
  } catch (...) {
    return record_failure();
  }
}

[[noreturn]] inline void refuse(const std::string& message) {
  throw Error(ErrorCode::invalid_argument, message);
}

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) refuse(std::string(name) + " is null");
  return *pointer;
}

}  // namespace tutti::nccl
