#pragma once

// Maps CUDA's 16-bit and 8-bit floating-point types to their `DataType`.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <tutti/types.h>

namespace tutti {

template <>
struct DataTypeOf<__half> : DataTypeConstant<DataType::f16> {};
template <>
struct DataTypeOf<__nv_bfloat16> : DataTypeConstant<DataType::bf16> {};
template <>
struct DataTypeOf<__nv_fp8_e4m3> : DataTypeConstant<DataType::f8e4m3> {};
template <>
struct DataTypeOf<__nv_fp8_e5m2> : DataTypeConstant<DataType::f8e5m2> {};

}  // namespace tutti
