#pragma once

// Turns tutti's errors into tutti_torch.Error.

#include <tutti/error.h>

#include <exception>
#include <string>
#include <vector>

namespace tutti::pytorch {

// What PyTorch calls a group and the ranks of its job.
struct Names {
  std::string group;
  std::string description;
  // For each rank of the tutti job. It is -1 for a rank that a shrink has left out.
  std::vector<int> global_ranks;
};

// Whether the call was turned down, and the group still works.
inline bool is_refusal(const Error& error) {
  return error.code() == ErrorCode::invalid_argument || error.code() == ErrorCode::unsupported;
}

// Call once, with the GIL.
void import_error_class();
// Takes the GIL. PyTorch passes the result through its futures and its autograd engine unchanged.
std::exception_ptr to_python(const Error& error, const Names& names);

}  // namespace tutti::pytorch
