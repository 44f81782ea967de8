#pragma once

// The exception that tutti throws, and its error codes.

#include <stdexcept>
#include <string>
#include <vector>

#include <tutti/export.h>

namespace tutti {

enum class ErrorCode {
  invalid_argument,  ///< Refused before anything was sent or written.
  mismatch,          ///< The ranks did not make the same call.
  peer_lost,         ///< A rank died, or its connection broke.
  timeout,           ///< A rank did not arrive in time.
  aborted,           ///< Some rank called `abort()`.
  system,            ///< The operating system refused something.
  cuda,              ///< CUDA, or a library on top of it, reported an error.
  unsupported,       ///< A valid request that this build or layout cannot serve.
};

TUTTI_API const char* name(ErrorCode code) noexcept;

/// The one exception that tutti throws.
class TUTTI_API Error : public std::runtime_error {
 public:
  /// `what()` is the message with "tutti: " in front.
  Error(ErrorCode code, const std::string& message, std::vector<int> ranks = {});
  Error(ErrorCode code, const std::string& message, std::vector<int> ranks,
        std::vector<int> job_ranks);

  ErrorCode code() const noexcept { return code_; }
  /// The ranks at fault, ascending. Empty when the error blames none.
  const std::vector<int>& ranks() const noexcept { return ranks_; }
  /// The ranks at fault by their numbers at connect, ascending. It includes ranks outside this
  /// communicator, if its own ranks are only waiting for those.
  const std::vector<int>& job_ranks() const noexcept { return job_ranks_; }

 private:
  ErrorCode code_;
  std::vector<int> ranks_;
  std::vector<int> job_ranks_;
};

}  // namespace tutti
