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

template <class Element, class Wide>
struct Kind {
  __host__ __device__ static Wide scalar(const Factor& factor) {
    Element value;
    memcpy(static_cast<void*>(&value),
           factor.on_device != nullptr ? factor.on_device : &factor.bits, sizeof value);
    return static_cast<Wide>(value);
  }
  __host__ __device__ static void multiply(const void* in, void* out, size_t i, Wide by) {
    const auto value = static_cast<Wide>(static_cast<const Element*>(in)[i]);
    static_cast<Element*>(out)[i] = static_cast<Element>(value * by);
  }
};

// Integers wrap, so signed ones multiply as unsigned.
#pragma nv_exec_check_disable
template <class Body>
__host__ __device__ void with_kind(DataType type, Body body) {
  switch (type) {
    case DataType::i8:
    case DataType::u8:
      return body(Kind<uint8_t, uint32_t>());
    case DataType::i32:
    case DataType::u32:
      return body(Kind<uint32_t, uint32_t>());
    case DataType::f8e4m3:
      return body(Kind<__nv_fp8_e4m3, float>());
    case DataType::f8e5m2:
      return body(Kind<__nv_fp8_e5m2, float>());
    case DataType::f16:
      return body(Kind<__half, float>());
    case DataType::bf16:
      return body(Kind<__nv_bfloat16, float>());
    case DataType::f32:
      return body(Kind<float, float>());
    case DataType::f64:
      return body(Kind<double, double>());
    default:
      return body(Kind<uint64_t, uint64_t>());
  }
}

__global__ void multiply(const void* in, void* out, size_t count, Factor factor) {
  with_kind(factor.type, [&](auto kind) {
    const auto by = kind.scalar(factor);
    cuda::for_each_index(count, [&](size_t i) { kind.multiply(in, out, i, by); });
  });
}

}  // namespace

std::optional<double> as_scale(const Factor& factor) {
  if (factor.on_device != nullptr || factor.type < DataType::f8e4m3) return std::nullopt;
  double scale = 0;
  with_kind(factor.type, [&](auto kind) { scale = static_cast<double>(kind.scalar(factor)); });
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
  with_kind(factor.type, [&](auto kind) {
    for (size_t i = 0; i < in.count(); ++i) kind.multiply(in.data(), out, i, kind.scalar(factor));
  });
}

}  // namespace tutti::nccl
