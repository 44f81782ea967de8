#pragma once

#include <ATen/ATen.h>
#include <tutti/tutti.h>

#include <deque>
#include <torch/csrc/distributed/c10d/Types.hpp>

namespace tutti::pytorch {

using Tensors = std::vector<at::Tensor>;

// Turns one call's tensors into Buffers, and keeps the tensors alive. A non-contiguous or
// misaligned tensor, or a list of tensors, goes through a contiguous copy.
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

  // For a tensor that is no Buffer. The result lasts as long as this object.
  const at::Tensor& hold(const at::Tensor& tensor) { return held_.emplace_back(tensor); }
  // The contiguous copy of the last list.
  const at::Tensor& last_flattened() const { return *last_flattened_; }

  // Fills the contiguous copies of the inputs. An earlier call may write to the inputs until then.
  void begin();
  // Copies the outputs back from their contiguous copies. On a `side_stream` the copying can go on
  // after the tensors are released, so the caching allocator is told through record_stream.
  void finish(std::optional<c10::Stream> side_stream = {});

 private:
  void check(const at::Tensor& tensor) const;
  Buffer to_buffer(const at::Tensor& tensor, bool reads, bool writes);
  Buffer flatten(const Tensors& tensors, const at::Tensor& like, bool writes);

  c10::Device device_;
  std::deque<at::Tensor> held_;
  const at::Tensor* last_flattened_ = nullptr;
  std::vector<std::pair<at::Tensor, at::Tensor>> copy_ins_;  // To, from.
  std::vector<std::pair<at::Tensor, at::Tensor>> copy_backs_;
};

// Options::subtype: 0, unless tutti lacks the tensor's type.
uint16_t subtype_of(const at::Tensor& tensor);

// In tutti's elements, of which a complex number has two.
size_t count_of(const at::Tensor& tensor);
std::vector<size_t> counts_of(const Tensors& tensors);
// Each rank's element count in an all_to_all_single, from the split sizes. Empty `rows` means an
// even split.
std::vector<size_t> counts_of(const at::Tensor& tensor, const std::vector<int64_t>& rows,
                              int ranks);

// Gives `options` the op and scale of `op`. Throws if `tensor` cannot be reduced with it.
void set_reduction(Options& options, const c10d::ReduceOp& op, const at::Tensor& tensor);

}  // namespace tutti::pytorch
