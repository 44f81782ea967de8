#pragma once

// Macros that turn a failed CUDA call into a `tutti::Error`.

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <exception>
#include <string>

#include <tutti/error.h>

/// Throws a `cuda` Error if `call` fails, with the call, its file and line, and the library's text.
#define TUTTI_CHECK(call) TUTTI_CHECK_WITH(call, "")

/// The same, with a `context` string that is built only on failure.
#define TUTTI_CHECK_WITH(call, context)                             \
  ::tutti::cuda::detail::check((call), {#call, __FILE__, __LINE__}, \
                               [&] { return ::std::string(context); })

/// Put after a kernel launch. Under TUTTI_LOG=debug it also waits for the kernel.
#define TUTTI_CHECK_LAUNCH(stream) \
  ::tutti::cuda::detail::check_launch(stream, {"a kernel launch", __FILE__, __LINE__})

/// For libraries that throw, such as Thrust: evaluates the expression, and reports alike.
#define TUTTI_CHECK_THROWING(...)                                                        \
  ::tutti::cuda::detail::check_throwing([&]() -> decltype(auto) { return __VA_ARGS__; }, \
                                        {#__VA_ARGS__, __FILE__, __LINE__})

namespace tutti::cuda {

/// Specialise this to check another library's status type. It needs
/// `static bool ok(Status)` and `static std::string describe(Status)`.
template <class Status>
struct StatusTraits;

template <>
struct StatusTraits<cudaError_t> {
  static bool ok(cudaError_t status) {
    if (status == cudaSuccess) return true;
    cudaGetLastError();  // Clears the error, or the next launch would report it.
    return status == cudaErrorPeerAccessAlreadyEnabled;
  }
  static std::string describe(cudaError_t status) {
    return std::string(cudaGetErrorName(status)) + ": " + cudaGetErrorString(status);
  }
};

template <>
struct StatusTraits<CUresult> {
  static bool ok(CUresult status) {
    return status == CUDA_SUCCESS || status == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
  }
  TUTTI_API static std::string describe(CUresult status);
};

#ifdef NCCL_H_  // Include nccl.h first.
template <>
struct StatusTraits<ncclResult_t> {
  static bool ok(ncclResult_t status) { return status == ncclSuccess || status == ncclInProgress; }
  static std::string describe(ncclResult_t status) { return ncclGetErrorString(status); }
};
#endif

namespace detail {

struct CallSite {
  const char* call;
  const char* file;
  int line;
};

[[noreturn]] TUTTI_API void raise(const CallSite& site, const std::string& reason,
                                  const std::string& context);
TUTTI_API bool waits_for_launches();

template <class Status, class Context>
void check(Status status, const CallSite& site, Context context) {
  if (!StatusTraits<Status>::ok(status))
    raise(site, StatusTraits<Status>::describe(status), context());
}

inline void check_launch(cudaStream_t stream, const CallSite& site) {
  check(cudaGetLastError(), site, [] { return ""; });
  auto capture = cudaStreamCaptureStatusNone;
  if (waits_for_launches() && cudaStreamIsCapturing(stream, &capture) == cudaSuccess &&
      capture == cudaStreamCaptureStatusNone) {
    check(cudaStreamSynchronize(stream), site, [] { return "while it ran"; });
  }
}

template <class Call>
decltype(auto) check_throwing(Call call, const CallSite& site) {
  try {
    return call();
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    raise(site, error.what(), "");
  }
}

}  // namespace detail
}  // namespace tutti::cuda
