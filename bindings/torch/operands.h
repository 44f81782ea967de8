#pragma once

#include <ATen/ATen.h>
#include <tutti/tutti.h>

#include <torch/csrc/distributed/c10d/Types.hpp>

namespace tutti::pytorch {

using Tensors = std::vector<at::Tensor>;

// The buffers of one call's tensors, which it keeps alive. A tensor that does not lie in index
// order, and a list of tensors, get a dense stand-in.
class Operands {
 public:
  explicit Operands(c10::Device device) : device_(device) {}

  Buffer read(const at::Tensor& tensor) { return hold(tensor, true, false); }
  Buffer write(const at::Tensor& tensor) { return hold(tensor, false, true); }
  Buffer update(const at::Tensor& tensor) { return hold(tensor, true, true); }
  // One after another. `like` gives their type.
  Buffer read(const Tensors& tensors, const at::Tensor& like) { return join(tensors, like, false); }
  Buffer write(const Tensors& tensors, const at::Tensor& like) { return join(tensors, like, true); }

  // Copies the stand-ins of outputs back. On a `foreign` stream those copies outlast the call, so
  // the allocator is told of them.
  void finish(std::optional<c10::Stream> foreign = {});

 private:
  void check(const at::Tensor& tensor) const;
  Buffer hold(const at::Tensor& tensor, bool reads, bool writes);
  Buffer join(const Tensors& tensors, const at::Tensor& like, bool writes);

  c10::Device device_;
  Tensors held_;
  std::vector<std::pair<at::Tensor, at::Tensor>> returns_;  // To, from.
};

// In tutti's elements, of which a complex number has two.
size_t count_of(const at::Tensor& tensor);
std::vector<size_t> counts_of(const Tensors& tensors);
// The parts of an all_to_all_single, from their numbers of rows. None means equal ones.
std::vector<size_t> counts_of(const at::Tensor& tensor, const std::vector<int64_t>& rows,
                              int ranks);

Options reducing(Options options, const c10d::ReduceOp& op, const at::Tensor& tensor);

}  // namespace tutti::pytorch
