#include "errors.h"

#include <c10/util/StringUtil.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>

#include <algorithm>

namespace tutti::pytorch {
namespace {

pybind11::handle error_class;  // Never released, so that it outlasts the module.

std::string describe(const Error& error, const Names& names, const std::vector<int>& at_fault) {
  // The library's line has the numbers at connect, which PyTorch may have changed since.
  const std::string line = "\n  at fault in the job   ";
  std::string message = error.what();
  message.resize(std::min(message.size(), message.rfind(line)));
  // Scripts look for these words in gloo's and NCCL's errors.
  if (error.code() == ErrorCode::timeout) message.insert(message.find(' ') + 1, "timed out: ");
  if (!names.group.empty()) {
    message += "\n  process group   " + names.group;
    if (!names.description.empty() && names.description != "undefined")
      message += " (" + names.description + ")";
  }
  if (!at_fault.empty() && at_fault != error.ranks())
    message += line + (at_fault.size() > 1 ? "ranks " : "rank ") + c10::Join(", ", at_fault);
  return message;
}

}  // namespace

void import_error_class() {
  pybind11::object found = pybind11::module_::import("tutti_torch.errors").attr("Error");
  error_class = found.release();
}

std::exception_ptr to_python(const Error& error, const Names& names) {
  std::vector<int> at_fault;
  for (const int job_rank : error.job_ranks()) {
    if (job_rank < std::ssize(names.global_ranks) && names.global_ranks[job_rank] >= 0)
      at_fault.push_back(names.global_ranks[job_rank]);
  }
  std::sort(at_fault.begin(), at_fault.end());

  const pybind11::gil_scoped_acquire gil;
  python_error raised;
  raised.message = describe(error, names, at_fault);
  const pybind11::object text = pybind11::bytes(raised.message).attr("decode")("utf-8", "replace");
  raised.type = error_class.inc_ref().ptr();
  // The arguments rather than an instance: that would collect a traceback, whose frames may hold
  // the Work that holds this error, in a cycle that Python cannot see.
  raised.value =
      pybind11::make_tuple(text, name(error.code()), at_fault, names.group).release().ptr();
  return std::make_exception_ptr(raised);
}

}  // namespace tutti::pytorch
