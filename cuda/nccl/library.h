#pragma once

#include <nccl.h>
#include <tutti/cuda/check.h>

#include <bit>
#include <map>
#include <optional>

#include "core/arithmetic.h"
#include "core/reduce.h"
#include "core/shared_library.h"

namespace tutti::cuda {

struct Nccl {
  // Fails if libtutti-nccl is loaded. NCCL calls its own functions by name, so those calls would
  // resolve to libtutti-nccl and re-enter tutti.
  Nccl() {
    constexpr const char* kMark = "tutti_stands_in_for_nccl";
    if (dlsym(RTLD_DEFAULT, kMark) != nullptr || library.has(kMark))
      fail(ErrorCode::unsupported, "libtutti-nccl stands in for NCCL in this process");
  }

  SharedLibrary library{"libnccl.so.2", "the nccl route"};
  TUTTI_IMPORT(ncclAllGather);
  TUTTI_IMPORT(ncclAllReduce);
  TUTTI_IMPORT(ncclBroadcast);
  TUTTI_IMPORT(ncclCommAbort);
  TUTTI_IMPORT(ncclCommFinalize);
  TUTTI_IMPORT(ncclCommGetAsyncError);
  TUTTI_IMPORT(ncclCommInitAll);
  TUTTI_IMPORT(ncclCommInitRankConfig);
  TUTTI_IMPORT(ncclGetErrorString);
  TUTTI_IMPORT(ncclGetLastError);
  TUTTI_IMPORT(ncclGetUniqueId);
  TUTTI_IMPORT(ncclGroupEnd);
  TUTTI_IMPORT(ncclGroupStart);
  TUTTI_IMPORT(ncclRecv);
  TUTTI_IMPORT(ncclRedOpCreatePreMulSum);
  TUTTI_IMPORT(ncclRedOpDestroy);
  TUTTI_IMPORT(ncclReduce);
  TUTTI_IMPORT(ncclReduceScatter);
  TUTTI_IMPORT(ncclSend);
};

inline const Nccl& nccl() {
  static const Nccl loaded;
  return loaded;
}

// A type of its own, since the public check of an ncclResult_t needs NCCL at link time.
struct NcclStatus {
  ncclResult_t code;
};

template <>
struct StatusTraits<NcclStatus> {
  static bool ok(NcclStatus status) {
    return status.code == ncclSuccess || status.code == ncclInProgress;
  }
  static std::string describe(NcclStatus status) {
    return fmt::format("{}: {}", nccl().ncclGetErrorString(status.code),
                       nccl().ncclGetLastError(nullptr));
  }
};

#define TUTTI_CHECK_NCCL(call) TUTTI_CHECK(NcclStatus{call})

// Runs `calls` between ncclGroupStart and ncclGroupEnd. The group ends even if `calls` throws.
template <class Calls>
void nccl_group(Calls calls) {
  TUTTI_CHECK_NCCL(nccl().ncclGroupStart());
  try {
    calls();
  } catch (...) {
    nccl().ncclGroupEnd();
    throw;
  }
  TUTTI_CHECK_NCCL(nccl().ncclGroupEnd());
}

struct NcclReduction {
  ncclDataType_t type;
  ncclRedOp_t op;
};

// Empty if NCCL has no matching reduction. NCCL's 8-bit floats are left out: they need newer GPUs,
// and saturate differently from tutti's.
inline std::optional<NcclReduction> to_nccl(const Reduction& reduction) {
  if (reduction.op > Op::max) return std::nullopt;
  const ncclRedOp_t op = reduction.op == Op::sum       ? ncclSum
                         : reduction.op == Op::product ? ncclProd
                         : reduction.op == Op::min     ? ncclMin
                                                       : ncclMax;
  switch (reduction.type) {
    case DataType::i8:
      return {{ncclInt8, op}};
    case DataType::u8:
      return {{ncclUint8, op}};
    case DataType::i32:
      return {{ncclInt32, op}};
    case DataType::u32:
      return {{ncclUint32, op}};
    case DataType::i64:
      return {{ncclInt64, op}};
    case DataType::u64:
      return {{ncclUint64, op}};
    case DataType::f16:
      return {{ncclFloat16, op}};
    case DataType::bf16:
      return {{ncclBfloat16, op}};
    case DataType::f32:
      return {{ncclFloat32, op}};
    case DataType::f64:
      return {{ncclFloat64, op}};
    default:
      return std::nullopt;
  }
}

// A PreMulSum operation for a floating-point type. `factor` is rounded to that type.
inline ncclRedOp_t make_premultiplied_sum(DataType type, double factor, ncclComm_t comm) {
  const std::map<DataType, uint64_t> ones{{DataType::f16, 0x3c00},
                                          {DataType::bf16, 0x3f80},
                                          {DataType::f32, std::bit_cast<uint32_t>(1.0F)},
                                          {DataType::f64, std::bit_cast<uint64_t>(1.0)}};
  alignas(double) auto scalar = std::bit_cast<std::array<std::byte, 8>>(ones.at(type));
  scale(type, factor, scalar.data(), scalar.data(), 1);
  ncclRedOp_t op{};
  TUTTI_CHECK_NCCL(nccl().ncclRedOpCreatePreMulSum(&op, scalar.data(),
                                                   to_nccl({type}).value_or(NcclReduction{}).type,
                                                   ncclScalarHostImmediate, comm));
  return op;
}

// The first stage of an average of floats: a sum of terms that are divided by a power of two.
class PartialSums {
 public:
  // `how` is `to_nccl(stage)`, which ignores the divisor. For an average of floats, returns a
  // PreMulSum operation that divides each term. The operation lives as long as `comm`.
  NcclReduction adapt(NcclReduction how, const Reduction& stage, ncclComm_t comm) {
    if (!stage.averages_floats()) return how;
    const std::pair key(comm, how.type);
    if (!ops_.contains(key))
      ops_[key] = make_premultiplied_sum(stage.type, 1.0 / stage.divisor, comm);
    return {how.type, ops_[key]};
  }

 private:
  std::map<std::pair<ncclComm_t, ncclDataType_t>, ncclRedOp_t> ops_;
};

}  // namespace tutti::cuda
