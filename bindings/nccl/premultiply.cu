#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <tutti/cuda/check.h>
#include <tutti/cuda/grid.h>

#include <cmath>
#include <cstring>

#include "premultiply.h"

namespace tutti::nccl {
namespace {

// Multiplies values that are stored as `Element`, with the arithmetic done in `Wide`.
template <class Element, class Wide>
struct Multiplier {
  __host__ __device__ static Wide scalar(const Factor& factor) {
    Element value;
    memcpy(static_cast<void*>(&value),
           factor.on_device != nullptr ? factor.on_device : &factor.bits, sizeof value);
    return static_cast<Wide>(value);
  }
  __host__ __device__ static void multiply(const void* in, void* out, size_t i, Wide scalar_value) {
    const auto value = static_cast<Wide>(static_cast<const Element*>(in)[i]);
    static_cast<Element*>(out)[i] = static_cast<Element>(value * scalar_value);
  }
};

// Integers wrap, so signed ones multiply as unsigned.
#pragma nv_exec_check_disable
template <class Body>
__host__ __device__ void dispatch_type(DataType type, Body body) {
  switch (type) {
    case DataType::i8:
    case DataType::u8:
      return body(Multiplier<uint8_t, uint32_t>());
    case DataType::i32:
    case DataType::u32:
      return body(Multiplier<uint32_t, uint32_t>());
    case DataType::f8e4m3:
      return body(Multiplier<__nv_fp8_e4m3, float>());
    case DataType::f8e5m2:
      return body(Multiplier<__nv_fp8_e5m2, float>());
    case DataType::f16:
      return body(Multiplier<__half, float>());
    case DataType::bf16:
      return body(Multiplier<__nv_bfloat16, float>());
    case DataType::f32:
      return body(Multiplier<float, float>());
    case DataType::f64:
      return body(Multiplier<double, double>());
    default:
      return body(Multiplier<uint64_t, uint64_t>());
  }
}

__global__ void multiply(const void* in, void* out, size_t count, Factor factor) {
  dispatch_type(factor.type, [&](auto multiplier) {
    const auto scalar_value = multiplier.scalar(factor);
    cuda::for_each_index(count, [&](size_t i) { multiplier.multiply(in, out, i, scalar_value); });
  });
}

}  // namespace

std::optional<double> as_scale(const Factor& factor) {
  if (factor.on_device != nullptr || factor.type < DataType::f8e4m3) return std::nullopt;
  double scale = 0;
  dispatch_type(factor.type,
                [&](auto multiplier) { scale = static_cast<double>(multiplier.scalar(factor)); });
  return std::isfinite(scale) ? std::optional(scale) : std::nullopt;
}

void prepare_premultiply() {
  cudaFuncAttributes attributes;
  TUTTI_CHECK(cudaFuncGetAttributes(&attributes, multiply));
}

void premultiply(ConstBuffer in, void* out, const Factor& factor, StreamView stream) {
  if (stream.is_set()) {
    multiply<<<cuda::blocks_for(in.count(), 256), 256, 0, stream.get()>>>(in.data(), out,
                                                                          in.count(), factor);
    TUTTI_CHECK_LAUNCH(stream.get());
    return;
  }
  dispatch_type(factor.type, [&](auto multiplier) {
    for (size_t i = 0; i < in.count(); ++i)
      multiplier.multiply(in.data(), out, i, multiplier.scalar(factor));
  });
}

}  // namespace tutti::nccl
