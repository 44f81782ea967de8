#pragma once

#include <ATen/ATen.h>
#include <tutti/tutti.h>

#include <torch/csrc/distributed/c10d/Types.hpp>

namespace tutti::pytorch {

using Tensors = std::vector<at::Tensor>;

// Turns one call's tensors into Buffers, and keeps the tensors alive. A non-contiguous tensor, or a
// list of tensors, goes through a contiguous copy.
class Operands {
 public:
  explicit Operands(c10::Device device) : device_(device) {}

  Buffer read(const at::Tensor& tensor) { return to_buffer(tensor, true, false); }
  Buffer write(const at::Tensor& tensor) { return to_buffer(tensor, false, true); }
  Buffer update(const at::Tensor& tensor) { return to_buffer(tensor, true, true); }
  // The tensors, concatenated. All must have the dtype of `like`.
  Buffer read(const Tensors& tensors, const at::Tensor& like) {
    return flatten(tensors, like, false);
  }
  Buffer write(const Tensors& tensors, const at::Tensor& like) {
    return flatten(tensors, like, true);
  }

  // Copies the outputs back from their contiguous copies. On a `side_stream` the copying can go on
  // after the tensors are released, so the caching allocator is told through record_stream.
  void finish(std::optional<c10::Stream> side_stream = {});

 private:
  void check(const at::Tensor& tensor) const;
  Buffer to_buffer(const at::Tensor& tensor, bool reads, bool writes);
  Buffer flatten(const Tensors& tensors, const at::Tensor& like, bool writes);

  c10::Device device_;
  Tensors held_;
  std::vector<std::pair<at::Tensor, at::Tensor>> copy_backs_;  // To, from.
};

// In tutti's elements, of which a complex number has two.
size_t count_of(const at::Tensor& tensor);
std::vector<size_t> counts_of(const Tensors& tensors);
// Each rank's element count in an all_to_all_single, from the split sizes. Empty `rows` means an
// even split.
std::vector<size_t> counts_of(const at::Tensor& tensor, const std::vector<int64_t>& rows,
                              int ranks);

// Returns `options` with the op and scale of `op`. Throws if `tensor` cannot be reduced with it.
Options reduction_options(Options options, const c10d::ReduceOp& op, const at::Tensor& tensor);

}  // namespace tutti::pytorch
