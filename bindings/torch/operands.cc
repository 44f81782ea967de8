#include "operands.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/functional.h>
#include <c10/core/InferenceMode.h>

#include <torch/csrc/distributed/c10d/Utils.hpp>

namespace tutti::pytorch {
namespace {

std::optional<DataType> type_of(const at::Tensor& tensor) {
  static const std::unordered_map<at::ScalarType, DataType> types{
      {at::kChar, DataType::i8},
      {at::kByte, DataType::u8},
      {at::kShort, DataType::i16},
      {at::kUInt16, DataType::u16},
      {at::kInt, DataType::i32},
      {at::kUInt32, DataType::u32},
      {at::kLong, DataType::i64},
      {at::kUInt64, DataType::u64},
      {at::kFloat8_e4m3fn, DataType::f8e4m3},
      {at::kFloat8_e5m2, DataType::f8e5m2},
      {at::kHalf, DataType::f16},
      {at::kBFloat16, DataType::bf16},
      {at::kFloat, DataType::f32},
      {at::kDouble, DataType::f64},
      {at::kBool, DataType::boolean}};
  const auto found = types.find(c10::toRealValueType(tensor.scalar_type()));
  return found == types.end() ? std::nullopt : std::optional(found->second);
}

// A type that tutti lacks can still be moved, as bytes.
DataType wire_type(const at::Tensor& tensor) { return type_of(tensor).value_or(DataType::u8); }

Buffer buffer_of(const at::Tensor& contiguous) {
  return {contiguous.data_ptr(), count_of(contiguous), wire_type(contiguous)};
}

// Inference mode allows the copy even if `to` requires grad or is an inference tensor.
void copy_values(const at::Tensor& to, const at::Tensor& from) {
  const c10::InferenceMode plain;
  to.copy_(from);
}

}  // namespace

void Operands::check(const at::Tensor& tensor) const {
  TORCH_CHECK_VALUE(tensor.layout() == at::kStrided, "tutti: a tensor is ", tensor.layout(),
                    "; make it dense");
  TORCH_CHECK_VALUE(tensor.device() == device_, "tutti: a tensor is on ", tensor.device(),
                    ", but another of the call is on ", device_);
}

Buffer Operands::to_buffer(const at::Tensor& tensor, bool reads, bool writes) {
  check(tensor);
  held_.push_back(tensor);
  const bool is_aligned =
      reinterpret_cast<uintptr_t>(tensor.data_ptr()) % size_of(wire_type(tensor)) == 0;
  if (is_aligned && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg())
    return buffer_of(tensor);
  TORCH_CHECK_VALUE(!writes || at::has_internal_overlap(tensor) != at::MemOverlap::Yes,
                    "tutti: elements of an output share memory, as after expand(); clone it");
  const at::Tensor contiguous = held_.emplace_back(at::empty(tensor.sizes(), tensor.options()));
  if (reads) copy_ins_.emplace_back(contiguous, tensor);
  if (writes) copy_backs_.emplace_back(tensor, contiguous);
  return buffer_of(contiguous);
}

Buffer Operands::flatten(const Tensors& tensors, const at::Tensor& like, bool writes) {
  int64_t total = 0;
  for (const at::Tensor& tensor : tensors) {
    check(tensor);
    TORCH_CHECK_VALUE(tensor.dtype() == like.dtype(), "tutti: a tensor is ", tensor.dtype(),
                      ", but another of the call is ", like.dtype());
    total += tensor.numel();
  }
  const at::Tensor& contiguous = hold(at::empty({total}, like.options()));
  last_flattened_ = &contiguous;
  for (int64_t offset = 0; const at::Tensor& tensor : tensors) {
    const at::Tensor part = contiguous.narrow(0, offset, tensor.numel()).view(tensor.sizes());
    offset += tensor.numel();
    held_.push_back(tensor);
    if (writes)
      copy_backs_.emplace_back(tensor, part);
    else
      copy_ins_.emplace_back(part, tensor);
  }
  return buffer_of(contiguous);
}

void Operands::begin() {
  for (const auto& [to, from] : copy_ins_) copy_values(to, from);
}

void Operands::finish(std::optional<c10::Stream> side_stream) {
  for (const auto& [to, from] : copy_backs_) {
    copy_values(to, from);
    if (side_stream) to.record_stream(*side_stream);
  }
}

uint16_t subtype_of(const at::Tensor& tensor) {
  return type_of(tensor) ? 0 : static_cast<uint16_t>(tensor.scalar_type());
}

size_t count_of(const at::Tensor& tensor) {
  return tensor.numel() * tensor.element_size() / size_of(wire_type(tensor));
}

std::vector<size_t> counts_of(const Tensors& tensors) { return c10::fmap(tensors, count_of); }

std::vector<size_t> counts_of(const at::Tensor& tensor, const std::vector<int64_t>& rows,
                              int ranks) {
  c10d::checkSplitSizes(rows, tensor, ranks);
  std::vector<size_t> counts(ranks, count_of(tensor) / ranks);
  const size_t row = tensor.size(0) == 0 ? 0 : count_of(tensor) / tensor.size(0);
  for (size_t rank = 0; rank < rows.size(); ++rank) counts[rank] = rows[rank] * row;
  return counts;
}

void set_reduction(Options& options, const c10d::ReduceOp& op, const at::Tensor& tensor) {
  // In the order of PyTorch's RedOpType.
  constexpr std::array ops{Op::sum,     Op::avg,    Op::product, Op::min, Op::max,
                           Op::bit_and, Op::bit_or, Op::bit_xor, Op::sum};
  TORCH_CHECK_VALUE(op.op_ < ops.size(), "tutti: the reduction is unknown");
  TORCH_CHECK_TYPE(type_of(tensor), "tutti: cannot reduce ", tensor.dtype());
  options.op = ops[op.op_];
  TORCH_CHECK_VALUE(!tensor.is_complex() || options.op <= Op::avg,
                    "tutti: complex numbers have no ", name(options.op), " by parts");
  if (options.op >= Op::bit_and && tensor.is_floating_point()) {
    throw Error(ErrorCode::invalid_argument, c10::str("op is ", name(options.op), ", which ",
                                                      name(wire_type(tensor)), " does not have"));
  }
  if (op.op_ == c10d::ReduceOp::PREMUL_SUM) {
    const auto& factor = static_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_);
    options.scale =
        factor.tensor_factor.defined() ? factor.tensor_factor.item<double>() : factor.double_factor;
  }
}

}  // namespace tutti::pytorch
